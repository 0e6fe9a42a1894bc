"""Estimating and cancelling the I/Q images of the receiver and of each transmitter.

A mixer with I/Q imbalance maps x to `x + image * conj(x)`, which copies each tone to the opposite frequency. Scrambling
makes those copies uncorrelated with the rest of a sounding frame, so least squares estimates all coefficients from the
residual of the channel fit. A transmitter's image rotates with its carrier and the receiver's does not, which makes
them separable. Until a carrier has rotated or a mirror has switched, only their sum matters.
"""

from dataclasses import dataclass

import numpy as np

from hil.arrays import POWER_EPSILON, Complexes, Floats, Ints, compute_power
from hil.phy.estimation.pilot_fit import SoundingFit
from hil.phy.waveform import frame
from hil.phy.waveform.frame import compute_phasors
from hil.serialization import stored_keys

PRIOR_POWER = 10 ** (-25 / 10)
"""The prior power of an image: about that of an AD9361 receiver without quadrature tracking."""
FORGETTING_FACTOR = 0.99
"""The weight of the earlier frames at each update, so that the estimate tracks a radio as it warms up."""


@stored_keys(coefficients="coefficients", normal_matrix="normal", projections="projections")
@dataclass
class ImageEstimator:
    """Recursive least squares for the image coefficients. Each axis has the transmitters and then the receiver."""

    coefficients: Complexes
    normal_matrix: Complexes
    projections: Complexes

    @classmethod
    def from_prior(cls, transmitter_count: int) -> ImageEstimator:
        size = transmitter_count + 1
        return cls(np.zeros(size, complex), np.zeros((size, size), complex), np.zeros(size, complex))

    def update_coefficients(
        self,
        fit: SoundingFit,
        frame_number: int,
        symbol_indices: Ints,
        correction_rad: Floats,
        cancelled_images: Complexes,
    ) -> None:
        """Update the coefficients from the residual of one sounding frame.

        Args:
            fit: The frame's channel fit.
            frame_number: Selects the scrambling and the combs.
            symbol_indices: The fitted symbols, (symbols,).
            correction_rad: The carrier corrections that they were sent with, (transmitters, symbols).
            cancelled_images: The coefficients that were already cancelled in the frame, (transmitters + 1,).
        """
        scrambling = frame.get_scrambling(frame_number)[symbol_indices]
        pilots = frame.get_pilots(len(correction_rad), frame_number, symbol_indices)
        # A correction rotates the signal and its image in opposite directions, so they differ by twice its angle.
        transmitter_images = (
            pilots[..., ::-1] * fit.channels * compute_phasors(2 * correction_rad % (2 * np.pi))[:, :, None]
        )
        receiver_image = (pilots * fit.channels).sum(0)[:, ::-1].conj()
        images = np.concatenate([transmitter_images, receiver_image[None]]) * (scrambling * scrambling[:, ::-1]).conj()
        images = images.reshape(len(images), -1)
        weight = 1 / (float(compute_power(fit.residual).mean()) + POWER_EPSILON)
        normal_matrix = (images.conj() @ images.T).astype(complex) * weight
        projections = (images.conj() @ fit.residual.ravel()).astype(complex) * weight + normal_matrix @ cancelled_images
        self.normal_matrix, self.projections = (
            FORGETTING_FACTOR * self.normal_matrix + normal_matrix,
            FORGETTING_FACTOR * self.projections + projections,
        )
        # The second term keeps the matrix invertible where the images are inseparable and there is no noise.
        ridge = 1 / PRIOR_POWER + 1e-6 * self.normal_matrix.diagonal().real
        self.coefficients = np.linalg.solve(self.normal_matrix + np.diag(ridge), self.projections)


def cancel_images(samples: Complexes, images: Complexes) -> Complexes:
    """Return `samples - images * conj(samples)`, which cancels a receiver's image or predistorts for a transmitter's.

    `images` has the shape of `samples` without the last axis.
    """
    corrected = samples.conj()
    corrected *= -images.astype(np.complex64)[..., None]
    corrected += samples
    return corrected
