"""The reference for tests of exact delivery."""

import numpy as np

from hil.schemes.digital import blocks
from hil.schemes.uplink.interface import draw_seed
from hil.seeds import create_rng


def compute_quantized_rows(rows, senders, bit_depth, rng):
    """Return `rows` as their devices round them in a round whose generator starts in the state of `rng`."""
    seed = draw_seed(rng)
    return np.array(
        [
            blocks.quantize(row, bit_depth, create_rng(seed, "rounding", device)).dequantize(len(row))
            for device, row in zip(senders, rows, strict=True)
        ]
    )
