"""Identifying the source of noise in excess of the receiver's noise floor."""

import numpy as np

from hil.arrays import POWER_EPSILON, Floats, Ints, compute_power
from hil.phy.estimation.channel_tracker import ChannelTracker
from hil.phy.synchronization.faults import Cause, Fault
from hil.phy.synchronization.link_log import LinkLog
from hil.phy.transport.manifest import Manifest
from hil.phy.transport.receiver import DecodedBurst
from hil.phy.waveform.equalization import compute_notch_power, compute_reference_gains

MIN_NOISE_FRACTION = 0.15
"""An impairment is reported if its measured power is this fraction of the noise. The threshold is low because only the
strongest echo is measured, and each echo also causes inter-symbol interference."""


def compute_echo_fractions(channel: ChannelTracker, states: Ints) -> Floats:
    """Return the fraction of each transmitter's power in `states` that long echoes and deep notches turn into noise."""
    responses = [channel[state] for state in np.unique(states).tolist()]
    tones = np.array([response.tones for response in responses])
    # The stored reference gains are not used, because drift may have made them too high.
    gains = compute_reference_gains(tones)
    notch_fractions = compute_notch_power(tones, gains).sum(0) / (compute_power(gains).sum(0) + POWER_EPSILON)
    fractions: Floats = notch_fractions + sum(response.echo_power for response in responses) / sum(
        response.powers for response in responses
    )
    return fractions


def identify_noise_source(
    log: LinkLog, manifest: Manifest, decoded: DecodedBurst, echo_fractions: Floats, distortion: float
) -> Fault:
    """Return a fault for the most likely source of a burst's noise: echoes, distortion or interference.

    Args:
        log: Provides the radios' names.
        manifest: The burst's manifest.
        decoded: The burst as received.
        echo_fractions: The result of `compute_echo_fractions`, (transmitters,).
        distortion: `Levels.distortion`, a fraction of the received power.
    """
    received_powers = compute_power(manifest.precoders * manifest.promised).sum(-1)
    noise_power = float(decoded.noise_power.mean(0).sum())
    echo_powers = np.bincount(manifest.transmitter_indices, received_powers, len(echo_fractions)) * echo_fractions
    if echo_powers.sum() > MIN_NOISE_FRACTION * noise_power:
        return log.create_fault(Cause.ECHOES, echo_powers == echo_powers.max())
    return log.create_fault(
        Cause.DISTORTION
        if distortion * received_powers.sum() > 2 * MIN_NOISE_FRACTION * noise_power
        else Cause.INTERFERENCE
    )
