"""The channel between the simulated radios: multipath, mirrors, and conversion between their clocks."""
