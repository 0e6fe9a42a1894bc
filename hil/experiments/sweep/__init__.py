"""Runs a grid of settings for several seeds, on local processes or a Dask cluster."""

from hil.experiments.sweep.procedure import FinishedSweep, Progress, sweep

__all__ = ["FinishedSweep", "Progress", "sweep"]
