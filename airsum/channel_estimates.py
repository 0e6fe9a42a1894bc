"""Soundings that a user requests through `Air.estimate_channel`."""

import numpy as np
from numpy.typing import ArrayLike

from hil.arrays import Complexes, Ints
from hil.channel.survey import describe_states
from hil.errors import InputError
from hil.link import Link, LinkInfo, TransmitterLostError, parts_of

MAX_GAIN_COUNT = 2**21
"""The limit on devices times states in one call, which bounds the memory of the pilots."""
PILOT_COUNT = 64
"""The pilot symbols per device and state. Radio links use a whole frame, which has more."""


def validate_states(states: ArrayLike | None, info: LinkInfo) -> Ints:
    """Return `states` as an array, by default all mirror masks. Raise `InputError` for one that the bench lacks."""
    try:
        array = np.asarray(info.states if states is None else states)
    except ValueError:
        array = np.empty(0)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise InputError(f"states must be a non-empty list of integers, such as [0, 5]; found {states!r:.60}")
    if len(array) * info.devices > MAX_GAIN_COUNT:
        raise InputError(f"states: {len(array):,} states of {info.devices:,} devices exceed {MAX_GAIN_COUNT:,} gains")
    masks, carriers, antennas = parts_of(array.astype(np.int64))
    valid_mask = np.isin(masks, info.states) & (carriers < info.carriers) & np.isin(antennas, range(info.antennas))
    if not valid_mask.all():
        raise InputError(f"the bench has no state {array[valid_mask.argmin()]}, only {describe_states(info.states)}")
    return array.astype(np.int64)


def measure_gains(link: Link, states: Ints) -> Complexes:
    """Return the estimated gains, (devices, states). Those of a device whose transmitter is lost are zero."""
    try:
        return link.sound(states, PILOT_COUNT).gains
    except TransmitterLostError:  # A link raises each loss once, and then measures the other transmitters.
        return link.sound(states, PILOT_COUNT).gains
