"""Differential privacy of each device's whole contribution, from the receiver's noise or the devices' own."""
