"""Fits a digital twin, which is a simulated waveform bench, to the measurements of a bench."""
