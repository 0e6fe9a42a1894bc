"""The round loop: device selection, update transforms, the scheme, its validation, scoring and observers."""
