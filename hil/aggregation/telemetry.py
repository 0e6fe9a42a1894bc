"""The time and the radios' temperatures in each round, by which a drift of the bench can be traced."""

import time

from hil.link import LinkInfo, State
from hil.metrics import Metric
from hil.results.rounds_log import RoundRecord

WALL_TIME_S = Metric("wall_time_s", label="Time since the start")
TEMPERATURE_C = Metric("temperature_c", ("radio",), "\N{DEGREE SIGN}C", "Temperature")


class Telemetry:
    """It is not used on simulated benches, whose rounds must not depend on when they were computed."""

    def __init__(self, link_info: LinkInfo) -> None:
        self._read_temperatures_c = link_info.read_temperatures_c
        self._start_time_s = time.time()

    def read_metrics(self) -> RoundRecord:
        """Return the time since the run started, including any pause before it was resumed, and the temperatures."""
        metrics: RoundRecord = {WALL_TIME_S: round(time.time() - self._start_time_s, 3)}
        return metrics | ({TEMPERATURE_C: self._read_temperatures_c()} if self._read_temperatures_c else {})

    def get_state(self) -> State:
        return {"start_time_s": self._start_time_s}

    def restore(self, state: State) -> None:
        self._start_time_s = state["start_time_s"]
