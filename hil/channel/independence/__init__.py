"""Tests of whether mirror states fade independently, and selection of the states to use."""

from hil.channel.independence.analysis import Analysis, analyse

__all__ = ["Analysis", "analyse"]
