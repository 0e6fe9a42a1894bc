"""Trains many devices at once, by running a trace of the model with an extra dimension."""
