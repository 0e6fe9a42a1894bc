"""The interface through which a run or a survey updates the live page."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hil.arrays import Floats
from hil.errors import describe_failure
from hil.link import Link, LinkInfo, Sounding, parts_of, state_of
from hil.live.curve import LearningCurve
from hil.live.faults import FaultList, create_entry
from hil.live.gains import GainTable, describe_receiver
from hil.live.publisher import PageUpdate, Publisher
from hil.phy.instrumentation.monitor import Monitor, Reading
from hil.phy.link import RadioLink
from hil.reports.labels import describe_level
from hil.schemes.base import Aggregate
from hil.updates import Updates

PLOTTED_VALUE_COUNT = 48
"""The page plots this many values of a sum, evenly spaced."""
LOCK_PARTS = ("radios", "mask", "receiver", "response")
"""The parts that are valid only under the lock in which they were measured. Without a lock they are sent as None."""


class LivePage:
    """Collects the page's content from a run or a survey. No method blocks on a browser."""

    def __init__(self, title: str, *, has_sums: bool) -> None:
        self.address = ""
        self.status = "Starting"
        self._gains: GainTable | None = None
        self._info: LinkInfo | None = None
        self._parts: PageUpdate = {"title": title, "has_sums": has_sums}
        self._faults, self._curve = FaultList(), LearningCurve()
        self._monitor: Monitor | None = None
        self._radio_names: list[str] = []
        self._is_sum_due = True

    @contextmanager
    def observe_link(self, link: Link) -> Iterator[GainTable]:
        """Show the radios of `link` during the block. Yield the table to which the caller adds soundings and bursts."""
        self._info = link.info
        self._gains = self._gains or GainTable(link.info)  # A survey opens its bench again for each placement.
        names = [link.sender_name(index) for index in range(self._gains.row_count)]
        self._parts["bench"] = {
            "level": describe_level(link.info.level),
            "names": names,
            "transmitters": link.info.transmitters,
            "mirror_count": link.info.mirror_count,
            "has_radios": isinstance(link, RadioLink),
        }
        if isinstance(link, RadioLink):
            self._radio_names = names
            self._monitor = Monitor(link, self._faults.add)
        try:
            yield self._gains
        finally:
            monitor, self._monitor = self._monitor, None
            if monitor:
                monitor.flush_faults()

    def show_fault(self, message: str) -> None:
        self._faults.add(message, [index for index, name in enumerate(self._radio_names) if name in message])

    def show_sum(self, aggregate: Aggregate, updates: Updates | None, weights: Floats) -> None:
        """Show `aggregate` and its fault. The true sum of any `updates` is computed at most once per page refresh."""
        if aggregate.fault:
            self.show_fault(aggregate.fault)
        self._parts["skipped"] = aggregate.skipped
        if aggregate.skipped:
            self._parts["sum"] = None
        elif self._is_sum_due:
            self._is_sum_due = False
            length = len(aggregate.estimate)
            indices = np.linspace(0, length - 1, min(PLOTTED_VALUE_COUNT, length)).astype(int)
            true_values = [None] * len(indices) if updates is None else updates.mix(weights)[indices]
            self._parts["sum"] = {"true": true_values, "received": aggregate.estimate[indices]}

    def show_round(self, record: Mapping[str, Any]) -> None:
        self.status = f"Round {record['round']:,}"
        self._curve.add_round(record)

    def show_placement(self, placement_index: int, soundings: Sequence[Sounding], carriers_hz: Sequence[float]) -> None:
        """Replace the gains by those of a survey's placement, which has one sounding for each carrier."""
        assert self._info is not None
        info = replace(self._info, carriers_hz=carriers_hz)
        gains = GainTable(info, caption=f"placement {placement_index + 1}")
        for carrier, sounding in enumerate(soundings):
            # A transmitter that is lost on one carrier keeps its gains on the others.
            gains.add_sounding(replace(sounding, states=state_of(sounding.states, carrier), lost=()))
        self._gains = gains

    def show_ending(self, text: str, *, ok: bool) -> None:
        self._parts["ending"] = {"ok": ok, "text": text}

    def get_content(self) -> PageUpdate:
        """Return the page's current content. The publisher's thread calls this."""
        content, gains, monitor = self._parts | dict.fromkeys(LOCK_PARTS), self._gains, self._monitor
        self._is_sum_due = True
        undiagnosed_entries = []
        if gains:
            content["gains"] = gains.build_tables()
            if not self._radio_names:
                content |= gains.build_last_phase()
        if monitor and self._info:
            reading = monitor.read()
            content |= _describe_reading(reading, self._info.antennas)
            if reading.failure:
                self.show_fault(describe_failure(reading.failure))
            if loss := reading.undiagnosed_loss:
                undiagnosed_entries.append(create_entry(str(loss), loss.suspect_indices, time.time()))
        elif self._radio_names:
            content["lock"] = "Not streaming"
        faults = undiagnosed_entries + self._faults.get_entries()
        return content | {"status": self.status, "curve": self._curve.get_columns(), "faults": faults}


def _describe_reading(reading: Reading, antenna_count: int) -> PageUpdate:
    content: PageUpdate = {"lock": "Locked" if reading.is_locked else "Searching for a lock"}
    if spectrum := reading.spectrum:
        content["spectrum"] = {"mhz": (spectrum.frequencies_hz / 1e6).round(6), "peak_dbfs": spectrum.peak_dbfs.round()}
        content["moment"] = {
            "at_s": round(time.time(), 2),
            "locked": reading.is_locked,
            "carrier_hz": spectrum.carrier_hz,
            "dbfs": spectrum.mean_dbfs.round(1),
            "angle_error_deg": reading.angle_error_deg.round(2),
        }
    if snapshot := reading.snapshot:
        mask, _, antenna = map(int, parts_of(np.array(snapshot.state)))
        content["mask"], content["receiver"] = mask, describe_receiver(snapshot.carrier_hz, antenna, antenna_count)
        content["radios"] = {
            "snr_db": snapshot.snr_db.round(1),
            "offset_hz": snapshot.carrier_offsets_hz.round(),
            "angle_error_deg": reading.latest_angle_error_deg.round(1),
        }
        content["response"] = {"khz": snapshot.tones_hz / 1e3, "dbfs": snapshot.tones_dbfs.round(1)}
    return content


@contextmanager
def open_page(title: str, port: int = 0, *, has_sums: bool = True) -> Iterator[LivePage]:
    """Serve the page on 127.0.0.1 during the block, print its address, and finally show the block's outcome."""
    page = LivePage(title, has_sums=has_sums)
    publisher = Publisher(page.get_content, port)
    try:
        page.address = publisher.address
        print(f"Live page: {page.address}", flush=True)
        yield page
    except BaseException as error:
        is_interrupted = isinstance(error, KeyboardInterrupt | SystemExit)
        reason = "; ".join([describe_failure(error), *getattr(error, "__notes__", [])])
        if not is_interrupted:
            page.show_fault(reason)
        page.show_ending(
            "airsum was stopped." if is_interrupted else f"airsum has stopped: {reason}", ok=is_interrupted
        )
        raise
    else:
        page.show_ending("airsum has finished.", ok=True)
    finally:
        publisher.close()
