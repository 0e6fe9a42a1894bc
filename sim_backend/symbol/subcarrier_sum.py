"""The superposition of an analog burst whose weights differ between subcarriers."""

import numpy as np

from hil.arrays import Complexes, Floats
from hil.updates import Payload


def superpose_subcarriers(payload: Payload, weights: Complexes, noise: Complexes, *, iq: bool) -> Floats:
    """Return the received values, (length,). Symbol `i` uses subcarrier `i % subcarriers`.

    Args:
        payload: The real rows.
        weights: Each sender's effective weight on each subcarrier, (senders, subcarriers).
        noise: The combined noise, (OFDM symbols, subcarriers), in single precision. The sum is added to it in place.
        iq: Whether the first half of a row is sent on I and the second half on Q.
    """
    length = payload.length
    in_phase_count = (length + 1) // 2 if iq else length
    symbols, received = np.zeros(noise.size, dtype=np.complex64), noise.reshape(-1)
    for row, row_weights in zip(payload.each_row(), weights.astype(np.complex64), strict=True):
        symbols.real[:in_phase_count] = row[:in_phase_count]
        symbols.imag[: length - in_phase_count] = row[in_phase_count:]
        noise += symbols.reshape(noise.shape) * row_weights
    return np.concatenate([received.real[:in_phase_count], received.imag[: length - in_phase_count]])
