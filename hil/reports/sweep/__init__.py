"""The report of one sweep, or of several side by side."""

from hil.reports.sweep.report import write_sweep_report

__all__ = ["write_sweep_report"]
