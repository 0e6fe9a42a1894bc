"""The diagnostic checks of `airsum doctor`."""
