"""Interfaces for gap-free sample streams, and the radio drivers that implement them."""
