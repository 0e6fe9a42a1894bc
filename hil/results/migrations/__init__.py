"""Converting what earlier releases stored to the current format, on reading. No other package tests a format version.

Release 0.1.0 wrote format 1, 0.2.0 wrote format 2, and 0.3.0 writes format 3.
A migration never writes to the stored files.
"""
