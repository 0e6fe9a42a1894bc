"""Simulated radios, sample by sample. They share no signal processing with the physical layer that they test."""
