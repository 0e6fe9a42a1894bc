"""The policies of `training.scheduler`. To write your own, subclass `Scheduler` and name it as `module:Class`."""

import copy
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hil.aggregation.round_result import RoundResult
from hil.aggregation.selection import DeviceSelector, RandomSelector, Selection
from hil.aggregation.validation import ValidatingLink
from hil.arrays import Floats, Ints, compute_power
from hil.errors import AirsumError, InputError
from hil.learning.settings import TrainingSettings
from hil.link import Cost, Link, LinkDownError, LinkInfo, State, select_pilots, state_of
from hil.seeds import create_rng
from hil.settings import import_object
from hil.settings.imports import get_signature
from hil.settings.objects import get_display_name

PILOT_REPEAT_COUNT = 16
"""The default number of pilot symbols for each device. A design choice, equal to a scheme's shortest sounding."""


@dataclass
class SchedulingContext:
    """What a scheduler knows in one round. Arrays have one entry for each device of the bench.

    Attributes:
        round_index: The round's index, counted from 1.
        count: The number of devices to choose: `devices_per_round`, or all.
        info: The link's constant properties.
        rng: A generator that depends only on the seed and the round.
        energy: The transmit energy so far, including pilots.
        compute_times_s: The computing times without their jitter.
        selection_counts: The number of rounds in which a device was selected.
        last_selected_rounds: The latest round in which a device was selected, or zero if there is none.
        used_counts: The number of rounds in which a device's update had a weight in the mean.
        cost: The cost of this round's calls of `measure_snrs`.
    """

    round_index: int
    count: int
    info: LinkInfo
    rng: np.random.Generator
    energy: Floats
    compute_times_s: Floats
    selection_counts: Ints
    last_selected_rounds: Ints
    used_counts: Ints
    _link: Link
    cost: Cost = field(default_factory=Cost)

    def measure_snrs(
        self, devices: ArrayLike | None = None, state: int | None = None, repeat_count: int = PILOT_REPEAT_COUNT
    ) -> Floats:
        """Sound the channel, and return `|gain|^2 max_power / noise_power`, averaged over antennas and subcarriers.

        The pilots count toward the air time and the energy. The result has one linear SNR for each of `devices`, and
        is zero while the link is down.

        Args:
            devices: The indices of the devices that send pilots. The default is all.
            state: The mirror state. The default is the bench's first.
            repeat_count: The number of pilot symbols for each device.
        """
        info = self.info
        indices = np.arange(info.devices) if devices is None else _validate_devices(devices, info.devices)
        columns = state_of(info.states[0] if state is None else state, antennas=np.arange(info.gains_per_state))
        try:
            with select_pilots(self._link, indices):
                sounding = ValidatingLink(self._link).sound(columns, repeat_count)
        except LinkDownError as error:
            self.cost += error.cost
            return np.zeros(len(indices))
        self.cost += sounding.cost
        power_gains = compute_power(sounding.gains[indices]).mean(axis=1)
        return np.asarray(power_gains * info.max_power[indices] / sounding.noise_power)


class Scheduler(ABC):
    """A policy that chooses the devices of each round, before they train. One instance serves one run."""

    @abstractmethod
    def choose_devices(self, context: SchedulingContext) -> ArrayLike:
        """Return the distinct indices of at least one device, normally of `context.count`."""

    def get_state(self) -> State:
        """Return what the policy keeps beyond the history in its context, for checkpoints."""
        return {}

    def restore(self, state: State) -> None:
        """Restore `state`, a result of `get_state`."""
        if state:
            raise InputError(f"{type(self).__name__} has get_state() but no restore(state); add one, and resume again")


class RoundRobin(Scheduler):
    def choose_devices(self, context: SchedulingContext) -> ArrayLike:
        return ((context.round_index - 1) * context.count + np.arange(context.count)) % context.info.devices


class BestChannel(Scheduler):
    def choose_devices(self, context: SchedulingContext) -> ArrayLike:
        return np.argsort(-context.measure_snrs(), kind="stable")[: context.count]


class ProportionalFair(Scheduler):
    """Chooses the highest ratios of the current Shannon rate to the total of the rates at which a device was chosen."""

    def __init__(self) -> None:
        self._served_rates: Floats | float = 0.0

    def choose_devices(self, context: SchedulingContext) -> ArrayLike:
        rates = np.log1p(context.measure_snrs())
        served_rates = np.zeros(len(rates)) + self._served_rates
        devices = np.argsort(-rates / np.maximum(served_rates, 1e-200), kind="stable")[: context.count]
        served_rates[devices] += rates[devices]
        self._served_rates = served_rates
        return devices

    def get_state(self) -> State:
        return {"served_rates": self._served_rates}

    def restore(self, state: State) -> None:
        self._served_rates = state["served_rates"]


BUILT_IN_SCHEDULERS = {"round_robin": RoundRobin, "best_channel": BestChannel, "proportional_fair": ProportionalFair}


class SchedulerSelector(DeviceSelector):
    """Runs a `Scheduler`, keeps the history of its context, and validates its choice."""

    def __init__(self, scheduler: Scheduler, seed: int, count: int, compute_times_s: Floats) -> None:
        self._scheduler, self._seed, self._count, self._compute_times_s = scheduler, seed, count, compute_times_s
        names = "selection_counts", "last_selected_rounds", "used_counts"
        self._history = {name: np.zeros(len(compute_times_s), dtype=np.int64) for name in names}
        self._energy: Floats = np.zeros(len(compute_times_s))

    def select_devices(self, round_index: int, link: Link) -> Selection:
        history = self._history
        context = SchedulingContext(
            round_index=round_index,
            count=self._count,
            info=link.info,
            rng=create_rng(self._seed, "scheduler", round_index),
            energy=self._energy.copy(),
            compute_times_s=self._compute_times_s.copy(),
            selection_counts=history["selection_counts"].copy(),
            last_selected_rounds=history["last_selected_rounds"].copy(),
            used_counts=history["used_counts"].copy(),
            _link=link,
        )
        devices = np.sort(_validate_devices(self._scheduler.choose_devices(context), link.info.devices))
        history["selection_counts"][devices] += 1
        history["last_selected_rounds"][devices] = round_index
        return Selection(devices, context.cost)

    def observe_round(self, result: RoundResult) -> None:
        self._history["used_counts"][result.used_devices] += 1

    def observe_energy(self, device_energy: Floats) -> None:
        self._energy = device_energy

    def get_state(self) -> State:
        return {"history": copy.deepcopy(self._history), "scheduler": self._scheduler.get_state()}

    def restore(self, state: State) -> None:
        self._history = copy.deepcopy(state["history"])
        self._scheduler.restore(state["scheduler"])


def create_selector(
    training: TrainingSettings, compute_times_s: Floats, seed: int, module_directory: Path
) -> DeviceSelector:
    """Return a new selector for `training.scheduler`. `compute_times_s` has one entry for each device."""
    if training.scheduler == "random":
        return RandomSelector(seed, training.devices_per_round)
    try:
        scheduler = _create_scheduler(training.scheduler, module_directory)
    except InputError as error:
        raise InputError(f"training.scheduler: {error}") from error
    return SchedulerSelector(scheduler, seed, training.devices_per_round or len(compute_times_s), compute_times_s)


def _create_scheduler(setting: object, module_directory: Path) -> Scheduler:
    target = setting
    if isinstance(setting, str):
        target = BUILT_IN_SCHEDULERS.get(setting) or import_object(setting, module_directory)
    if isinstance(target, Scheduler):
        return copy.deepcopy(target)  # A scheduler keeps state, so each run needs its own instance.
    name = get_display_name(target)
    if not (isinstance(target, type) and issubclass(target, Scheduler)):
        raise InputError(f"{name} is not a subclass of hil.aggregation.schedulers.Scheduler")
    if inspect.isabstract(target):
        raise InputError(f"{name} must define choose_devices")
    try:
        get_signature(target).bind()
    except TypeError:
        raise InputError(f"the constructor of {name} has required arguments; name or pass an instance") from None
    return target()


def _validate_devices(raw_devices: ArrayLike, device_count: int) -> Ints:
    devices = np.asarray(raw_devices)
    is_index_list = devices.ndim == 1 and devices.size > 0 and devices.dtype.kind in "iu"
    if not is_index_list or len(set(devices.tolist()) & set(range(device_count))) != len(devices):
        raise AirsumError(
            f"the scheduler gave the devices {devices.tolist()!r:.60}; "
            f"expected at least one index from 0 to {device_count - 1}, without duplicates"
        )
    return devices.astype(np.int64)
