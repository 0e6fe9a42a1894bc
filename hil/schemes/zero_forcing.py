"""The standard multi-antenna baseline: one receive beam, through which the selected devices invert their gains."""

from typing import Literal

import numpy as np

from hil.arrays import Complexes, Floats
from hil.power import zero_forcing
from hil.schemes.beamforming import Beamforming, BeamformingScheme
from hil.schemes.truncated_inversion import TruncatedInversion, TruncatedInversionSettings

MAX_THRESHOLD_ITERATIONS = 3
"""The maximum number of iterations. The best threshold depends on the beam, which depends on the selected devices."""


class ZeroForcingSettings(TruncatedInversionSettings):
    beamformer: Literal["eigenvector", "sdr", "sca"] = "sca"


class ZeroForcing(BeamformingScheme, TruncatedInversion):
    """With one antenna it is truncated inversion. With more, the threshold applies to the total power gain."""

    settings_model = ZeroForcingSettings
    settings: ZeroForcingSettings

    def form_beams(
        self, gains: Complexes, max_power: Floats, noise_power: float, weights: Floats, beams: int
    ) -> Beamforming:
        trials: dict[bytes, tuple[float, Complexes, Floats]] = {}
        beamforming_loss = 1.0
        for _ in range(MAX_THRESHOLD_ITERATIONS):
            lossless_combiner, target_weights = self.invert_channels(
                np.linalg.norm(gains, axis=2), max_power, noise_power * beamforming_loss, weights
            )
            target_weights, selected_mask = target_weights[:, 0], target_weights[:, 0] > 0
            if not selected_mask.any():
                return Beamforming(np.zeros_like(gains[:1]), np.zeros_like(gains[:, :, :1]), target_weights)
            if selected_mask.tobytes() in trials:
                break
            beam = self._compute_beam(
                gains[selected_mask, 0] * (np.sqrt(max_power[selected_mask]) / target_weights[selected_mask])[:, None]
            )
            beam_power = float(np.vdot(beam, beam).real)
            trials[selected_mask.tobytes()] = (
                float(np.sum((target_weights - weights) ** 2)) + noise_power * beam_power,
                beam,
                target_weights,
            )
            beamforming_loss = beam_power / float(lossless_combiner[0]) ** 2
        _, beam, target_weights = min(trials.values(), key=lambda trial: trial[0])
        beam_gains = gains[:, 0] @ beam.conj()
        precoders = np.divide(
            target_weights, beam_gains, out=np.zeros_like(beam_gains), where=(target_weights > 0) & (beam_gains != 0)
        )
        return Beamforming(beam[None, None], precoders[:, None, None], target_weights)

    def _compute_beam(self, gains: Complexes) -> Complexes:
        if self.settings.beamformer == "eigenvector":
            return zero_forcing.compute_eigenvector_beam(gains)
        method = zero_forcing.compute_sdr_beam if self.settings.beamformer == "sdr" else zero_forcing.compute_sca_beam
        return method(gains, np.random.default_rng(0))  # A fixed seed, so that a resumed run makes the same plan.
