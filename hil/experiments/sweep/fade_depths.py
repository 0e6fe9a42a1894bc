"""Measures how deeply each device is faded in the reference state, which is the bench's first mirror mask."""

from contextlib import suppress

import numpy as np

from hil.arrays import Floats, Ints, compute_power
from hil.link import Link, LinkDownError
from hil.metrics import Metric
from hil.results.rounds_log import RoundRecord
from hil.results.table import DEVICE_DIMENSION
from hil.seeds import create_rng

REFERENCE_GAIN_DB = Metric("reference_gain_db", (DEVICE_DIMENSION,), label="Gain in the reference state")
FADE_DEPTH_DB = Metric("fade_depth_db", (DEVICE_DIMENSION,))

MAX_OTHER_STATES = 15
"""With independent Rayleigh gains, the mean power of this many states has a standard deviation of 1.1 dB."""
PILOT_COUNT = 64
"""The pilot symbols per device and state. Radio links use a whole frame, which has more."""
MAX_ATTEMPTS = 3


def measure_fade_depths(link: Link) -> RoundRecord:
    """Return each device's power gain in the reference state, and how far that lies below its mean in other states.

    A value is NaN if it cannot be measured: for a lost device, while the link is down, and for the depth on a bench
    with one state.
    """
    link.begin_round(1)
    powers = _measure_powers(link, _select_states(np.asarray(link.info.states)))
    powers = np.where(powers[:, :1] > 0, powers, np.nan)
    reference_db = 10 * np.log10(powers[:, 0])
    other_powers = powers[:, 1:].mean(axis=1) if powers.shape[1] > 1 else np.nan
    depths_db = 10 * np.log10(other_powers) - reference_db
    return {REFERENCE_GAIN_DB: reference_db.round(2), FADE_DEPTH_DB: depths_db.round(2)}


def _select_states(available_states: Ints) -> Ints:
    """Return the reference state, followed by a sample of the others that is the same for every run."""
    other_states = create_rng(0, "fade depth states").permutation(available_states[1:])[:MAX_OTHER_STATES]
    return np.concatenate([available_states[:1], other_states])


def _measure_powers(link: Link, states: Ints) -> Floats:
    """Return the power gains, (devices, states), or zeros if the link stays down. The run then reports the outage."""
    for _ in range(MAX_ATTEMPTS):
        with suppress(LinkDownError):
            return np.asarray(compute_power(link.sound(states, PILOT_COUNT).gains), dtype=float)
    return np.zeros((link.info.devices, len(states)))
