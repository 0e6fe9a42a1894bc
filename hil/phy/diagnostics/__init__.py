"""The health measurements, metrics and noise attribution that a link reports."""
