"""Plots and HTML, drawn from stored results only."""
