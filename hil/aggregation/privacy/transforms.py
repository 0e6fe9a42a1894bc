"""The device side of privacy: clipping, and the noise that a device adds itself."""

import math
import ssl
from collections import defaultdict

import numpy as np

from hil.aggregation.privacy.ledger import ROUNDING_MARGIN, compute_loss_budget
from hil.aggregation.privacy.settings import PrivacySettings
from hil.aggregation.transforms.base import TransformContext, UpdateTransform
from hil.arrays import Floats, iterate_chunks
from hil.errors import InputError
from hil.learning.device_state import DeviceStateStore
from hil.link import State
from hil.updates import Dense, ScaledUpdates, Updates

NORM_MARGIN = 1e-4
"""Rows are clipped to this fraction below `clip_norm`, which covers the error of a norm in single precision."""
MAX_SINGLE_PRECISION_LENGTH = 1 << 17
"""The norm of a longer row is accumulated in double precision, because its error could exceed `NORM_MARGIN`."""
POINTS_PER_VALUE = 0.65
"""Points drawn for each value. An accepted point (probability pi / 4) gives two, so the expected ratio is 2 / pi."""


def _compute_norms(updates: Updates) -> Floats:
    if updates.length <= MAX_SINGLE_PRECISION_LENGTH:
        return np.sqrt(updates.mean_squares() * updates.length)
    return np.sqrt(np.array([np.einsum("i,i", row, row, dtype=np.float64) for row in updates.each_row()]))


def clip_updates(updates: Updates, clip_norm: float) -> ScaledUpdates:
    """Return `updates` with each row scaled down to an L2 norm of at most `clip_norm`."""
    norms = _compute_norms(updates)
    if not (finite_mask := np.isfinite(norms)).all():
        raise InputError(f"privacy: the update of device {updates.senders[finite_mask.argmin()]} has no finite norm")
    max_norm = clip_norm * (1 - NORM_MARGIN)
    return ScaledUpdates(updates, max_norm / np.maximum(norms, max_norm))


def draw_secure_noise(count: int) -> Floats:
    """Return `count` standard normal values from OpenSSL's cryptographic generator, which has no seed to disclose.

    The operating system seeds it. Marsaglia's polar method converts its 64-bit words, so the tails extend to 13
    standard deviations. Both are several times as fast as `os.urandom` and the inverse distribution function.
    """
    noise = np.empty(0)
    while (missing_count := count - len(noise)) > 0:
        point_count = math.ceil(POINTS_PER_VALUE * missing_count)
        points = np.frombuffer(ssl.RAND_bytes(16 * point_count), np.int64).reshape(2, -1) * 2.0**-63
        squared_radii = points[0] ** 2 + points[1] ** 2
        indices = np.flatnonzero((squared_radii < 1) & (squared_radii > 0))
        points, squared_radii = points.take(indices, axis=1), squared_radii.take(indices)
        points *= np.sqrt(-2 * np.log(squared_radii) / squared_radii)
        noise = np.append(noise, points)
    return noise[:count]


class Clipping(UpdateTransform):
    """Bounds each row's norm. It must be the last transform."""

    def __init__(self, clip_norm: float) -> None:
        self._clip_norm = clip_norm

    def encode_update(self, updates: Updates, device_states: DeviceStateStore, context: TransformContext) -> Updates:
        return clip_updates(updates, self._clip_norm)


class DeviceNoise(UpdateTransform):
    """Clips each row and adds Gaussian noise, once a round. It must be the last transform.

    All that follows is post-processing: the row's statistics, every phase, antenna and retransmission, and any precoder
    that the server may choose. The noise depends only on `settings`, and on nothing in the round's context.
    """

    def __init__(self, settings: PrivacySettings) -> None:
        if settings.epsilon is None or settings.rounds is None:
            raise InputError(
                "privacy: devices that add their own noise require epsilon and rounds; "
                "without that noise, radios and remote devices have no privacy to account for"
            )
        self._clip_norm, self._loss_budget = settings.clip_norm, compute_loss_budget(settings)
        self.round_loss = self._loss_budget / settings.rounds
        """The `mu^2` of one release."""
        self._losses = defaultdict[int, float](float)
        """Each device's own total. It is not in the `DeviceStateStore`, which discards the state of an unused round."""

    def encode_update(self, updates: Updates, device_states: DeviceStateStore, context: TransformContext) -> Updates:
        clipped_updates, senders = clip_updates(updates, self._clip_norm), updates.senders.tolist()
        for sender in senders:
            if self._losses[sender] + self.round_loss > self._loss_budget * (1 + ROUNDING_MARGIN / 2):
                raise InputError(f"privacy: device {sender} has spent its budget, and sends no further update")
        for sender in senders:
            self._losses[sender] += self.round_loss
        noise_std = self._clip_norm / math.sqrt(self.round_loss)
        # Rounding the double-precision sum to single precision removes the low bits, which can identify the addends.
        noisy_rows = np.empty((len(senders), updates.length), np.float32)
        for noisy_row, row in zip(noisy_rows, clipped_updates.each_row(), strict=True):
            for noisy_chunk, chunk in zip(iterate_chunks(noisy_row), iterate_chunks(row), strict=True):
                noisy_chunk[:] = chunk + noise_std * draw_secure_noise(len(chunk))
        return Dense(noisy_rows, updates.senders)

    def get_device_state(self) -> State:
        """Return what a device on its own computer must store before it transmits."""
        return {"losses": [[device, loss] for device, loss in self._losses.items()]}

    def restore_device_state(self, state: State) -> None:
        """Restore a result of `get_device_state`. No total decreases."""
        for device, loss in state["losses"]:
            self._losses[device] = max(self._losses[device], loss)
