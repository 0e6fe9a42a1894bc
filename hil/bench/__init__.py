"""Bench settings, the hardware backends, and opening a bench as a link."""
