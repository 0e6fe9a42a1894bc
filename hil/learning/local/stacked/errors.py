"""The error that makes a run use the loop trainer."""


class UntraceableModelError(Exception):
    """The stacked trainer cannot train the model. The message is stored as the reason for the loop trainer."""
