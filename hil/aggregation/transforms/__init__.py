"""Transforms of the updates between local training and the scheme, with one file for each."""
