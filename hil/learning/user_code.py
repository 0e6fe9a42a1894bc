"""Imports user code, and reports the file and line at which it raises."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hil
from hil.errors import AirsumError, InputError
from hil.learning.randomness import seed_generators
from hil.resource_errors import reraise_resource_error
from hil.settings import import_object

_LIBRARY_PATH_PREFIXES = (sysconfig.get_path("stdlib"), str(Path(hil.__file__).parent) + "/", "<frozen")


def resolve_object(setting: Any, module_directory: Path, *, only_torch: bool = False) -> Any:
    """Return the object that `module:object` names, or `setting` itself if it is not a string.

    The import runs with separately seeded generators. A module is executed once per process, so if its draws or its
    seeding affected the run, a worker's first run would differ from its later ones.
    """
    if not isinstance(setting, str):
        return setting
    with seed_generators(0, only_torch=only_torch):
        return import_object(setting, module_directory)


def is_user_file(file_name: str) -> bool:
    """Return whether `file_name` belongs neither to the standard library, nor to `hil`, nor to an installed package."""
    return not (
        file_name.startswith(_LIBRARY_PATH_PREFIXES) or "site-packages" in file_name or "dist-packages" in file_name
    )


def format_user_location(error: BaseException) -> str:
    """Return the file, line and source of the innermost user frame in the traceback of `error`, or "" if none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    return f" ({frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line})" if frames else ""


def format_error(error: BaseException) -> str:
    """Return one line with the type of `error`, its message and its location in user code."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}{format_user_location(error)}"


class DataError(InputError):
    """An error in the data that is detected while the model is built. Its message already names the key."""


@contextmanager
def annotate_errors(subject: str, *, include_libraries: bool = False) -> Iterator[None]:
    """Prefix an `InputError` with `subject`, and convert an exception in user code to one with its location.

    With `include_libraries`, exceptions in libraries are converted too. Use it where only the user's input can be the
    cause. A failure of memory or of a GPU always becomes a `ResourceError`.
    """
    try:
        yield
    except DataError:
        raise
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__
    except Exception as error:
        reraise_resource_error(error)
        if isinstance(error, AirsumError) or not (include_libraries or format_user_location(error)):
            raise
        raise InputError(f"{subject}: {format_error(error)}") from error
