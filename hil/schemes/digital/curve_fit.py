"""Measures the decoder's block error curves in white Gaussian noise, and writes them to `curves.yaml`.

python -m hil.schemes.digital.curve_fit [--blocks N] [--out PATH]
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import yaml
from scipy.optimize import minimize
from scipy.special import log_ndtr

from hil.arrays import Floats, Numbers
from hil.schemes.digital import ldpc
from hil.schemes.digital.curves import CURVES_PATH, compute_floor_decay, find_base_mode
from hil.schemes.digital.modes import MODES, Mode
from hil.seeds import create_rng

SEARCH_BLOCK_COUNT = 48
SEARCH_RANGE_DB = -1.2, 0.1
"""The first blocks locate the waterfall in this range around the mode's threshold."""
WATERFALL_WIDTH = 2.0
"""The other blocks are spread over this many standard deviations on each side of the median."""
MIN_SPREAD_DB = 0.05
FLOOR_RANGE_DB = 0.8, 1.4
"""The error floor is measured this far above the median, which is where the default margin puts a plan."""
FLOOR_BLOCK_FACTOR = 6
"""The floor gets this many times the blocks of the waterfall."""

HEADER = """\
# Written by `python -m hil.schemes.digital.curve_fit --blocks {block_count}`.
# Each key is bits per symbol x symbols per block. At x dB above median_db, the block error rate is
# Phi(-x / spread_db), plus an error floor of floor * 10^-x.
"""


def simulate_failures(mode: Mode, sinrs_db: Floats, rng: np.random.Generator) -> Numbers:
    """Decode one random block at each of `sinrs_db`, and return the mask of the failures."""
    bits = rng.integers(0, 2, (len(sinrs_db), ldpc.INFO_BITS), dtype=np.uint8)
    symbols = mode.modulate(ldpc.encode(bits, mode.coded_bit_count))
    noise_powers = np.broadcast_to(10 ** (-sinrs_db[:, None].astype(np.float32) / 10), symbols.shape)
    noise = rng.standard_normal((len(bits), 2 * mode.symbols_per_block), dtype=np.float32).view(np.complex64)
    llrs = mode.demodulate(symbols + noise * np.sqrt(noise_powers / 2), np.ones_like(symbols), noise_powers)
    return ~ldpc.decode(llrs, lambda decoded_bits, rows: (decoded_bits == bits[rows]).all(axis=1))[1]


def fit_curve(sinrs_db: Floats, failure_mask: Numbers) -> tuple[float, float]:
    """Return the maximum-likelihood median and spread, in dB, of a Gaussian waterfall."""
    signs = np.where(failure_mask, 1, -1)
    result = minimize(
        lambda curve: -log_ndtr(signs * (curve[0] - sinrs_db) / curve[1]).sum(),
        [sinrs_db.mean(), 2 * MIN_SPREAD_DB],
        bounds=[(None, None), (MIN_SPREAD_DB, None)],
    )
    return float(result.x[0]), float(result.x[1])


def measure_curve(mode: Mode, block_count: int) -> tuple[float, float]:
    """Return the median and the spread, in dB, of the curve of `mode`, from `block_count` blocks in its waterfall."""
    rng = create_rng(0, "block error curves", mode.symbols_per_block)
    search_sinrs_db = mode.threshold_db + np.linspace(*SEARCH_RANGE_DB, SEARCH_BLOCK_COUNT)
    search_failure_mask = simulate_failures(mode, search_sinrs_db, rng)
    median_db, spread_db = fit_curve(search_sinrs_db, search_failure_mask)
    sinrs_db = median_db + WATERFALL_WIDTH * max(spread_db, 2 * MIN_SPREAD_DB) * np.linspace(-1, 1, block_count)
    failure_masks = [simulate_failures(mode, part, rng) for part in np.array_split(sinrs_db, block_count // 96 + 1)]
    return fit_curve(np.append(search_sinrs_db, sinrs_db), np.concatenate([search_failure_mask, *failure_masks]))


def measure_floor(mode: Mode, median_db: float, block_count: int) -> float:
    """Return the error floor of `mode`, extrapolated to `median_db`, from `block_count` blocks above the waterfall."""
    rng, margins_db = create_rng(0, "error floors", mode.symbols_per_block), np.linspace(*FLOOR_RANGE_DB, block_count)
    parts = np.array_split(median_db + margins_db, block_count // 96 + 1)
    failure_count = sum(simulate_failures(mode, part, rng).sum() for part in parts)
    return float(failure_count / compute_floor_decay(margins_db).sum())


def write_curves(
    block_count: Annotated[int, typer.Option("--blocks", min=1, help="Blocks in each mode's waterfall.")] = 400,
    output_path: Annotated[Path, typer.Option("--out", help="The output file.")] = CURVES_PATH,
) -> None:
    """Measure the block error curve of every mode with the LDPC decoder."""
    curves = {}
    for mode in MODES:
        name, copy_count = find_base_mode(mode)
        if copy_count == 1:
            median_db, spread_db = measure_curve(mode, block_count)
            floor = measure_floor(mode, round(median_db, 3), FLOOR_BLOCK_FACTOR * block_count)
            curves[name] = {
                "median_db": round(median_db, 3),
                "spread_db": round(spread_db, 3),
                "floor": round(floor, 4),
            }
    text = yaml.safe_dump(curves, default_flow_style=None, sort_keys=False)
    output_path.write_text(HEADER.format(block_count=block_count) + text)


if __name__ == "__main__":
    typer.run(write_curves)
