"""User-facing exceptions. The command line prints each as one line, without a traceback."""

import traceback


class AirsumError(Exception):
    """A run failed. It is the base class of airsum's exceptions.

    Attributes:
        exit_status: The `airsum` command's exit status for this error, which is 1.
    """

    exit_status = 1


class InputError(AirsumError, ValueError):
    """A file, an option or an argument is invalid.

    Attributes:
        exit_status: The `airsum` command's exit status for this error, which is 2.
    """

    exit_status = 2


class DivergenceError(InputError):
    """Training diverged: an update is not finite, or the final test loss is excessive."""


class BenchError(AirsumError):
    """A radio, the mirror board or the channel failed. A run stops at a checkpoint and can be resumed."""


def describe_failure(error: BaseException) -> str:
    """Format `error` as one line. An unexpected exception may come from user code, so its location is appended."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    message = str(error)
    if not (hasattr(error, "exit_status") or isinstance(error, OSError)):
        locations = [f" ({frame.filename}, line {frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
        message = f"{type(error).__name__}: {error}{''.join(locations[-1:])}"
    return " ".join(message.split())
