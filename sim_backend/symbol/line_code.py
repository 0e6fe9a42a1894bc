"""Closed-form crosstalk of the space-time line code of `hil.link.Beams`."""

import numpy as np

from hil.arrays import Complexes, Floats
from hil.updates import Payload


def compute_crosstalk(payload: Payload, crosstalk_weights: Complexes, *, iq: bool) -> Floats:
    """Return the interference that each value receives from the conjugate of its paired symbol.

    The first half of the symbols, x1, is paired with the second half, x2. With k indexing the senders, x1 receives
    `sum_k crosstalk_weights[k] * conj(x2[k])`, and x2 receives `-sum_k crosstalk_weights[k] * conj(x1[k])`.

    Args:
        payload: The senders' real values, (sender_count, length).
        crosstalk_weights: The weight with which each sender's conjugate symbols arrive, (sender_count,).
        iq: Whether the first half of the values is sent on I and the second half on Q.

    Returns:
        The real interference, (length,).
    """
    length, mixed = payload.length, payload.mix(crosstalk_weights.real) + 1j * payload.mix(crosstalk_weights.imag)
    symbol_count = (length + 1) // 2 if iq else length
    conjugates = np.pad(mixed[:symbol_count], (0, symbol_count % 2))
    conjugates[: length - symbol_count] -= 1j * mixed[symbol_count:]
    first_half, second_half = np.split(conjugates, 2)
    received = np.concatenate([second_half, -first_half])[:symbol_count]
    return np.concatenate([received.real, received.imag[: length - symbol_count]])
