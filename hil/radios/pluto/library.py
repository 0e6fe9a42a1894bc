"""Loads libiio, whose Python binding is on PyPI but whose C library is not."""

import ctypes.util
import importlib
from typing import Any

from hil.errors import BenchError

_INSTALL_LIBRARY_COMMAND = "`sudo apt install libiio0` or `conda install -c conda-forge 'libiio-c<1'`"
_INSTALL_BINDING_COMMAND = "`pip install 'pylibiio>=0.25,<1'`"


def load_libiio() -> Any:
    """Import and return the `iio` module, or raise `BenchError` unless it uses libiio 0.x.

    The streams call `refill`, `push` and `set_kernel_buffers_count`, which 1.x replaces with blocks and streams.
    """
    try:
        iio = importlib.import_module("iio")
    except ImportError:
        raise BenchError(f"libiio's Python binding is missing; run {_INSTALL_BINDING_COMMAND}") from None
    except (AttributeError, OSError, TypeError) as error:
        library = ctypes.util.find_library("iio")
        if library is None:
            raise BenchError(f"the libiio C library is not installed; run {_INSTALL_LIBRARY_COMMAND}") from None
        raise BenchError(
            f"{library} does not match its Python binding ({error}); both must be 0.x, the library 0.24 or later: "
            f"remove any libiio 1.x, then run {_INSTALL_LIBRARY_COMMAND}, and {_INSTALL_BINDING_COMMAND}"
        ) from None
    if iio.version[0] != 0:
        raise BenchError(
            f"libiio {iio.version[0]}.{iio.version[1]} is installed, and airsum uses the buffer API of 0.x, "
            "which 1.x lacks; "
            f"remove it, then run {_INSTALL_LIBRARY_COMMAND}, and {_INSTALL_BINDING_COMMAND}"
        )
    return iio
