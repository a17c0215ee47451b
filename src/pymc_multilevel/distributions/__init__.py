"""Likelihoods and parameterisations."""
