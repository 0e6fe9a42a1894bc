"""A bench under a live page whose rounds the test starts, so that no result depends on the wall clock."""

from contextlib import contextmanager

import numpy as np

from hil.aggregation.task import VectorTask
from hil.experiments.configuration.experiment import load_setup
from hil.experiments.observers.page import PageObserver
from hil.updates import Dense

WAVEFORM_BENCH = {"backend": "waveform", "devices": 3, "carrier_hz": 915e6, "clock": "measured"}
VALUE_COUNT = 4000


class MonitoredBench:
    def __init__(self, setup, link, observed_link, page):
        self.link, self._setup, self._observed_link, self._page = link, setup, observed_link, page
        self._round_index = 0

    def run_round(self):
        self._round_index += 1
        device_count = self.link.info.devices
        rows = np.random.default_rng(self._round_index).standard_normal((device_count, VALUE_COUNT), dtype=np.float32)
        task = VectorTask(Dense(rows, np.arange(device_count)), np.full(device_count, 1 / device_count))
        round_loop = self._setup.create_round_loop(self._observed_link)
        return round_loop.run_round(self._round_index, task, PageObserver(self._page)).result.aggregate

    def record_updates(self, interval_frames):
        """Return a list that receives the page's content at this interval of air time."""
        updates, receiver = [], self.link.rig.receiver
        read_frame = receiver.read

        def gather_and_read_frame():
            if self.link.get_status().frames_read % interval_frames == 0:
                updates.append(self._page.get_content())
            return read_frame()

        receiver.read = gather_and_read_frame
        return updates


@contextmanager
def open_monitored_bench(page, bench, seed=0):
    setup = load_setup({"scheme": {"max_sounded_states": 16}, "seed": seed}, bench, None, "sum")
    with setup.open_bench() as link, PageObserver(page).observe_link(link, link) as observed_link:
        yield MonitoredBench(setup, link, observed_link, page)
