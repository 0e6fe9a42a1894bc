"""Received samples as SigMF, with the metadata that the receiver needs to decode them again."""

DEFAULT_LIMIT_MB = 256.0
