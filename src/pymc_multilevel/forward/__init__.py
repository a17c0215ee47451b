"""Simulators and surrogates as PyTensor graphs."""
