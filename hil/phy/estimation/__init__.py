"""Estimators for the channel, clocks, I/Q images, interference and signal levels."""
