"""Monitoring an open `RadioLink`."""
