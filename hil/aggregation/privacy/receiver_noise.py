"""Privacy from the receiver's noise: the power of each analog burst is lowered until that noise is sufficient.

A device sends m values with a mean square of at most 1. In phase n it uses the precoder p[n], and all antennas together
receive it with the gain vector g[n], in complex noise of power N[n]. Against sending zeros, the burst is a Gaussian
mechanism with

    mu^2 = m / f * sum_n |p[n]|^2 |g[n]|^2 / N[n],

where f is 1 for I/Q packing and 1/2 for real packing. The combiner and the beams do not appear, because the receiver
need not use them. The two beams of a line code count as two phases, since that code is orthogonal.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import gammainccinv

from hil.aggregation.privacy.ledger import PrivacyLedger
from hil.arrays import Floats, Ints
from hil.link import Cost, LinkDownError, parts_of, state_of
from hil.schemes.planning.transceiver_plan import NOISE_FRACTION_BY_PACKING, TransceiverPlan
from hil.schemes.uplink.interface import Uplink

PILOT_SYMBOL_COUNT = 2**14
"""The length of the sounding of each state. It bounds the noise power to about 5%, which is 3% of `mu`."""
MAX_SHARED_MARGIN = 1.25
"""All devices of a phase lower their power for a bound on a power gain of up to this multiple of its estimate.

A device whose gain is less certain lowers only its own power further, and so loses weight. A design choice.
"""


class ReceiverNoiseLimiter:
    """The `BurstLimiter` that spends each sender's allowance in `ledger`."""

    def __init__(self, ledger: PrivacyLedger, clip_norm: float, min_loss: float) -> None:
        """No burst is sent once a device has less than `min_loss` of its budget left."""
        self.clip_norm, self.has_lowered_power = clip_norm, False
        self._ledger, self._min_loss = ledger, min_loss

    def can_send_burst(self) -> bool:
        return self._ledger.can_afford(self._min_loss)

    def limit_plan(self, plan: TransceiverPlan, uplink: Uplink) -> tuple[TransceiverPlan, Cost]:
        """Lower each phase's power as far as its senders require, and charge the burst.

        The combiner is raised by the same factor, so a weight in the sum changes only beyond `MAX_SHARED_MARGIN`.
        """
        if not self.can_send_burst():
            raise LinkDownError("the privacy budget is exhausted")
        ledger = self._ledger
        (estimated_losses, losses), cost = measure_losses(plan, uplink, ledger.failure_probability)
        allowances = ledger.compute_allowances(uplink.senders)
        excess_ratios = np.minimum(losses, MAX_SHARED_MARGIN * estimated_losses).sum(axis=1) / allowances
        power_divisors = (excess_ratios[:, None] * (losses > 0)).max(axis=0, initial=1.0)
        if plan.beams is not None:  # The two beams of a line code must keep their ratio.
            power_divisors[:] = power_divisors.max()
        sender_losses = (losses / power_divisors).sum(axis=1)
        sender_divisors = np.maximum(sender_losses / allowances, 1)
        ledger.charge_losses(uplink.senders, sender_losses / sender_divisors)
        self.has_lowered_power = bool(power_divisors.max() > 1)
        limited_plan = replace(
            plan,
            precoders=plan.precoders / np.sqrt(np.outer(sender_divisors, power_divisors)),
            combiner=plan.combiner * np.sqrt(power_divisors),
            target_weights=plan.target_weights / np.sqrt(sender_divisors),
        )
        return limited_plan, cost


def measure_losses(plan: TransceiverPlan, uplink: Uplink, failure_probability: float) -> tuple[Floats, Cost]:
    """Return estimates of `mu^2` for `plan` and upper bounds on it, (2, senders, phases), and the soundings' cost.

    The bounds of any one sender fail with at most `failure_probability`. The plan's own gains would not give a bound:
    they can be stale, shrunk, or measured on only some antennas.
    """
    masks, carriers, _ = parts_of(plan.states)
    phase_states, powers = state_of(masks, carriers), np.abs(plan.precoders) ** 2
    states = np.unique(phase_states).tolist()
    snrs, cost = np.zeros((2, *powers.shape)), Cost()
    for state in states:
        phases = np.flatnonzero(phase_states == state)
        if len(rows := np.flatnonzero(powers[:, phases].any(axis=1))):
            state_snrs, state_cost = _measure_snrs(
                uplink, state, uplink.senders[rows], failure_probability / len(states)
            )
            snrs[:, rows[:, None], phases] = state_snrs[..., None]
            cost += state_cost
    return powers * snrs * (uplink.length / NOISE_FRACTION_BY_PACKING[plan.packing]), cost


def _measure_snrs(uplink: Uplink, state: int, devices: Ints, failure_probability: float) -> tuple[Floats, Cost]:
    """Sound `state` on all antennas. Return estimates of `|g|^2 / N` and upper bounds, (2, devices), and the cost."""
    info = uplink.info
    pilot_count = len(devices) if info.selective_pilots else info.devices
    repeat_count = max(math.ceil(PILOT_SYMBOL_COUNT / pilot_count), 2)
    sounding = uplink.estimate_channel(state_of(state, antennas=np.arange(info.antennas)), repeat_count, devices)
    # The squared norm of n complex Gaussian errors of unit variance has a gamma distribution of shape n.
    tail_probability, noise_power = failure_probability / 2, sounding.noise_power
    if sounding.cost.channel_uses:  # Otherwise the bench has supplied the noise power, which is then exact.
        noise_dimension_count = pilot_count * (repeat_count - 1) * info.antennas
        noise_power *= noise_dimension_count / gammainccinv(noise_dimension_count, tail_probability)
    # `gain_variance` is proportional to the noise power, so this radius is right in units of the noise's true RMS.
    relative_variances = sounding.gain_variance[devices] / sounding.noise_power
    error_radii = np.sqrt(relative_variances * gammainccinv(info.antennas, tail_probability))
    amplitudes = np.linalg.norm(sounding.gains[devices], axis=1) / math.sqrt(noise_power)
    return np.stack([amplitudes, amplitudes + error_radii]) ** 2, sounding.cost
