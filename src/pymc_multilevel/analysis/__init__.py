"""Checks and summaries of a posterior."""
