"""Pytest fixtures and contract suites, for this project's tests and for users' own."""
