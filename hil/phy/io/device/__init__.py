"""The device side of the physical layer: all that a transmitter's own computer would do."""
