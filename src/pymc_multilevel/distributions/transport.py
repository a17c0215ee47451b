"""Moved to `families`."""

from .families import Family as Family
