"""The server side of privacy: it selects the source of the noise, and accounts for every round of a round loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from hil.aggregation.privacy.ledger import MIN_ALLOWANCE_FRACTION, PrivacyLedger
from hil.aggregation.privacy.receiver_noise import ReceiverNoiseLimiter
from hil.aggregation.privacy.settings import PrivacySettings
from hil.aggregation.privacy.transforms import Clipping, DeviceNoise
from hil.aggregation.transforms.base import UpdateTransform
from hil.aggregation.transforms.compression import Compression
from hil.arrays import Ints
from hil.errors import InputError
from hil.link import LinkInfo, State
from hil.metrics import Metric
from hil.results.files import read_json, write_json
from hil.results.rounds_log import RoundRecord
from hil.results.runs import FORMAT_VERSION
from hil.schemes.analog import AnalogScheme
from hil.schemes.base import Scheme

EPSILON = Metric("epsilon")
SIMULATION_ONLY_METRICS = (
    "nmse_db",
    "predicted_nmse_db",
    "compression_nmse_db",
    "mse",
    "true_arriving_weight",
    "true_arriving_weight_error",
)
"""These are computed from the true updates, so `epsilon` does not cover them. No control reads them."""
LEDGER_FILE = "privacy.json"
SEALED_METHODS = ("aggregate", "create_encoder", "estimate_mean")
"""A user's `AnalogScheme` that overrides one of these could read or transmit updates without being charged."""


class PrivacyMechanism(ABC):
    """One budget for each device, which all pipelines on a link share."""

    noise_source: ClassVar[str]

    def __init__(self, settings: PrivacySettings, ledger: PrivacyLedger, transform: UpdateTransform, min_loss: float):
        """`min_loss` is the `mu^2` that every device must have left for another round to begin."""
        self.settings, self.ledger = settings, ledger
        self.transform = transform
        """The last transform of each pipeline."""
        self._min_loss = min_loss

    @abstractmethod
    def attach_scheme(self, scheme: Scheme) -> None:
        """Prepare a new `scheme` for private rounds, or raise `InputError` if that is impossible."""

    @abstractmethod
    def charge_round(self, senders: Ints) -> None:
        """Charge the loss that `senders` incur before any burst."""

    @abstractmethod
    def attach_directory(self, run_directory: Path, *, is_resumed: bool) -> None:
        """Count the releases that a killed run made after its last checkpoint. Call it after restoring the ledger."""

    @property
    def is_exhausted(self) -> bool:
        return not self.ledger.can_afford(self._min_loss)

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries that privacy adds to a run's summary."""
        return {"privacy_noise": self.noise_source, "simulation_only": list(SIMULATION_ONLY_METRICS)}

    @property
    def outcome(self) -> dict[str, Any]:
        """The entries that a summary gets only when its run ends, since an earlier epsilon would be too low."""
        return {"epsilon": self.ledger.epsilon, "is_budget_exhausted": self.is_exhausted}

    def validate_transforms(self, transforms: Sequence[UpdateTransform]) -> None:
        """Raise `InputError` if the output of one of the preceding `transforms` cannot be clipped and perturbed."""
        for transform in transforms:
            if isinstance(transform, Compression) and not transform.compressor.is_linear:
                raise InputError(
                    f"privacy: clipping and noise would destroy the indices or the code that "
                    f"{type(transform.compressor).__name__} sends; use a linear compression, such as sketch"
                )

    def check_budget(self) -> None:
        """Raise `InputError` if no further round fits into the budget."""
        if self.is_exhausted:
            raise InputError(
                f"privacy: the budget is exhausted, so nothing was sent: epsilon is {self.ledger.epsilon:.4g} of "
                f"{self.settings.epsilon:g}, which was spread over {self.settings.rounds} rounds"
            )

    def restore(self, state: State) -> None:
        """Restore the ledger from the state of a round loop."""
        if "privacy" not in state:
            raise InputError("privacy: the run's earlier rounds were not private; choose another --out")
        self.ledger.restore(state["privacy"])

    def annotate_record(self, record: RoundRecord) -> RoundRecord:
        """Return `record` with `epsilon`, and with labels that mark the `SIMULATION_ONLY_METRICS`."""
        marked_record = {
            _mark_metric(name) if name in SIMULATION_ONLY_METRICS else name: value for name, value in record.items()
        }
        return marked_record | {EPSILON: self.ledger.epsilon}


class ReceiverNoiseMechanism(PrivacyMechanism):
    """Relies on the noise power and the antennas of a symbol-level bench, and charges each burst."""

    noise_source = "receiver"

    def __init__(self, settings: PrivacySettings, link_info: LinkInfo) -> None:
        if not link_info.symbol_level:
            raise InputError(
                "privacy.noise: receiver requires the symbol bench, because a real receiver can lower its noise or add "
                "antennas; use device"
            )
        if link_info.subcarriers > 1 or link_info.details.get("moves_in_time"):
            raise InputError(
                "privacy: the receiver's noise requires gains that are constant during a round "
                "and across the band; omit bench.subcarriers, bench.doppler_hz and bench.channel_model, "
                "or set privacy.noise to device"
            )
        if settings.epsilon is not None and settings.rounds is None:
            raise InputError("privacy.rounds: give the number of rounds over which epsilon is spread")
        ledger = PrivacyLedger(settings, link_info.devices)
        min_loss = MIN_ALLOWANCE_FRACTION * ledger.loss_budget / (settings.rounds or 1)
        super().__init__(settings, ledger, Clipping(settings.clip_norm), min_loss)

    def attach_scheme(self, scheme: Scheme) -> None:
        scheme_class = type(scheme)
        if not isinstance(scheme, AnalogScheme) or not all(
            getattr(scheme_class, name).__module__.startswith("hil.") for name in SEALED_METHODS
        ):
            raise InputError(
                f"privacy: the receiver's noise cannot protect the scheme {scheme_class.__name__}; use mirror, tdma or "
                "another AnalogScheme that only selects states and precoders, or set privacy.noise to device"
            )
        scheme.burst_limiter = ReceiverNoiseLimiter(self.ledger, self.settings.clip_norm, self._min_loss)

    def charge_round(self, senders: Ints) -> None:
        """Do nothing: the scheme's limiter charges each burst."""

    def attach_directory(self, run_directory: Path, *, is_resumed: bool) -> None:
        """Do nothing: a repeated round has the same signal and the same noise, so it is the same release.

        `plan_resume` rejects each change of the settings that could alter that signal.
        """


class DeviceNoiseMechanism(PrivacyMechanism):
    """Relies only on the noise that each device adds, and charges each round."""

    noise_source = "device"

    def __init__(self, settings: PrivacySettings, link_info: LinkInfo) -> None:
        transform = DeviceNoise(settings)
        super().__init__(settings, PrivacyLedger(settings, link_info.devices), transform, transform.round_loss)

    def attach_scheme(self, scheme: Scheme) -> None:
        """Do nothing: any scheme only post-processes the noisy rows."""

    def charge_round(self, senders: Ints) -> None:
        self.ledger.charge_losses(senders, self._min_loss)

    def attach_directory(self, run_directory: Path, *, is_resumed: bool) -> None:
        """A repeated round has new noise, so each charge is written to `LEDGER_FILE` before its release."""
        ledger, path = self.ledger, run_directory / LEDGER_FILE
        if is_resumed and path.exists():
            ledger.merge_losses(read_json(path, FORMAT_VERSION))
        ledger.on_charge = lambda: write_json(path, {"format_version": FORMAT_VERSION, **ledger.get_state()})
        ledger.on_charge()


def create_mechanism(settings: PrivacySettings, link_info: LinkInfo) -> PrivacyMechanism:
    """Return the mechanism that `settings.noise` selects on this link, with an unspent budget."""
    if settings.noise == "receiver" or (settings.noise == "auto" and link_info.symbol_level):
        return ReceiverNoiseMechanism(settings, link_info)
    return DeviceNoiseMechanism(settings, link_info)


def _mark_metric(name: str) -> Metric:
    metric = name if isinstance(name, Metric) else Metric(name)
    return Metric(name, metric.dims, metric.unit, f"{metric.label} (simulation only)")
