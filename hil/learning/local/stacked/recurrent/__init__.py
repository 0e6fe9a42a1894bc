"""Recurrent layers for the stacked trainer."""
