"""Federated learning over the air, on simulated or physical radios.

`run` trains a model, `sweep` compares settings over many seeds, `load` reads the stored results of either, and
`connect` opens a bench for a custom training loop. A device on its own computer takes part with `join`.
PyTorch is imported only when a model is trained.
"""

from importlib.metadata import version

from airsum.air import Air, connect
from airsum.device import Device, join
from airsum.results import Result, SweepResult, load
from airsum.runner import run, sweep
from hil.errors import AirsumError, BenchError, DivergenceError, InputError
from hil.learning.algorithms import Algorithm

__version__ = version("airsum")
__all__ = [
    "Air",
    "AirsumError",
    "Algorithm",
    "BenchError",
    "Device",
    "DivergenceError",
    "InputError",
    "Result",
    "SweepResult",
    "connect",
    "join",
    "load",
    "run",
    "sweep",
]
