"""Builds a model, binds it to its data and its task, and evaluates it."""
