"""Plots of what ArviZ does not draw. Each takes `ax` and returns the axes that it drew on."""
