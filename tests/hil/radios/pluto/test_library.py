import ctypes.util
import sys
from types import SimpleNamespace

import pytest

from hil.errors import BenchError
from hil.radios.pluto.library import load_libiio


def import_binding(library, monkeypatch):
    """Import the real binding again, with `find_library` returning `library`."""
    monkeypatch.delitem(sys.modules, "iio", raising=False)
    monkeypatch.setattr(ctypes.util, "find_library", lambda _: library)
    load_libiio()


def test_missing_library_error_names_the_package(monkeypatch):
    with pytest.raises(BenchError, match=r"not installed.*apt install libiio0"):
        import_binding(None, monkeypatch)


def test_library_without_the_expected_symbols_is_reported_as_a_mismatch(monkeypatch):
    """The case that pyadi-iio users report: the 0.x binding on a 1.x library."""
    with pytest.raises(BenchError, match=r"does not match its Python binding .*iio_.*pylibiio>=0.25,<1"):
        import_binding(ctypes.util.find_library("m"), monkeypatch)


def test_libiio_1_is_rejected(monkeypatch):
    monkeypatch.setitem(sys.modules, "iio", SimpleNamespace(version=(1, 0, "abcdefg")))
    with pytest.raises(BenchError, match=r"libiio 1\.0 is installed.*buffer API.*pylibiio>=0.25,<1"):
        load_libiio()
