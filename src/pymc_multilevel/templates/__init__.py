"""Multilevel models built from a table."""
