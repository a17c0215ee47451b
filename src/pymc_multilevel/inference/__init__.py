"""Inference beyond ``pm.sample``."""
