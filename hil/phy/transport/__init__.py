"""Sounding mirror states, and transmitting and decoding bursts, under a lock."""
