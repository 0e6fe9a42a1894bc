"""Exact sums of quantized values, which all devices transmit at once with a linear code."""
