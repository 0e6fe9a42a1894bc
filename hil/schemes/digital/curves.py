"""The block error rate of each mode against the SINR, from curves that `hil.schemes.digital.curve_fit` measured."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import yaml
from scipy.special import ndtr

from hil.arrays import Floats, to_decibels
from hil.schemes.digital.ldpc import BUFFER_BITS
from hil.schemes.digital.modes import Mode

CURVES_PATH = Path(__file__).with_name("curves.yaml")
FLOOR_DECADES_PER_DB = 1.0
"""The assumed slope of the error floor, which is too rare to fit. Its level is measured where plans operate."""


def find_base_mode(mode: Mode) -> tuple[str, int]:
    """Return the name of the curve for `mode`, and the factor on its SINR.

    Combining n whole copies of a QPSK codeword multiplies the SINR by exactly n, so those modes share one curve.
    """
    copy_count = mode.coded_bit_count // BUFFER_BITS if mode.coded_bit_count % BUFFER_BITS == 0 else 1
    return f"{mode.bits_per_symbol}x{mode.symbols_per_block // copy_count}", copy_count


def compute_block_error_rates(mode: Mode, sinrs: Floats) -> Floats:
    """Return the probability that a block of `mode` fails at each of the linear `sinrs`."""
    name, copy_count = find_base_mode(mode)
    curve = _load_curves()[name]
    margins_db = to_decibels(copy_count * sinrs) - curve["median_db"]
    waterfall_rates = ndtr(-margins_db / curve["spread_db"])
    return np.asarray(waterfall_rates + (1 - waterfall_rates) * curve["floor"] * compute_floor_decay(margins_db))


def compute_floor_decay(margins_db: Floats) -> Floats:
    """Return the error floor at `margins_db` above a curve's median, relative to the floor at the median."""
    return np.asarray(10 ** (-FLOOR_DECADES_PER_DB * np.maximum(margins_db, 0)))


def compute_raw_bit_error_rates(mode: Mode, sinrs: Floats) -> Floats:
    """Return the bit error rate before decoding. It counts only nearest neighbours, which is exact for QPSK."""
    level_count = math.isqrt(2**mode.bits_per_symbol)
    neighbour_rates = ndtr(-np.sqrt(3 * sinrs / (level_count**2 - 1)))
    return np.asarray(4 * (1 - 1 / level_count) / mode.bits_per_symbol * neighbour_rates)


@cache
def _load_curves() -> dict[str, dict[str, float]]:
    curves: dict[str, dict[str, float]] = yaml.safe_load(CURVES_PATH.read_text())
    return curves
