"""The exceptions of this package. `exit_status` is the exit status that a command should use for each."""


class MirrorError(Exception):
    """The board or its serial line failed. The mirror state is unknown: discard the current measurement."""

    exit_status = 1


class StateLostError(MirrorError):
    """The mirror state changed after the previous `apply`. Discard the measurement; the bank remains usable."""


class BoardMismatchError(MirrorError):
    """The board on the port is not the expected one, or runs incompatible firmware."""


class MirrorInputError(MirrorError, ValueError):
    """A mask or a setting is invalid. No mirror has switched."""

    exit_status = 2
