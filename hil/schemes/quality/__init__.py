"""Estimation of a burst's error and detection of its faults, without the true updates."""
