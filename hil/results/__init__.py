"""The stored formats and their versions."""
