"""Checks that all sample streams sustain the sample rate at the same time."""

import time
from collections import Counter
from dataclasses import replace

import numpy as np

from hil.bench.doctor.results import CheckResult
from hil.bench.doctor.signal_paths import create_link
from hil.bench.settings import RigBench
from hil.errors import BenchError
from hil.phy.diagnostics.health import Health
from hil.radios.rig import Rig
from hil.radios.settings import RadioSettings
from hil.radios.streams import BLOCK_SAMPLES

DURATION_S = 2.0
QUEUED_BLOCK_COUNT = 32
"""Transmit queue depth at which only insufficient throughput causes an underflow. `loop latency` checks `latency_s`."""
FAIL_GAP_COUNT = 3
"""The check fails at this many underflows or overflows in one stream, and warns at fewer. A design choice."""
MAX_GAP_COUNT = 12
"""At this many gaps in one stream, the measurement stops early, and the stream's status bit may be stuck."""
MIN_RATE_FRACTION = 0.9
"""The check fails below this fraction of `sample_rate_hz`, even if no radio reports a gap."""
SLOW_LINK_REMEDY = (
    "give the radio a USB 2 port of its own, on another controller if there is one; use a shorter cable and "
    "no network in between; or lower sample_rate_hz"
)


def check_throughput(rig: Rig, bench: RigBench, lock_duration_s: float) -> CheckResult:
    """Report the sample rate and any gaps. If these disagree, a lock of `lock_duration_s` decides between them."""
    rate_hz, gap_counts = _stream_zeros(rig, bench)
    stream_count = len(rig.transmitters) + 1
    summary = (
        f"{stream_count} streams at {rate_hz / 1e6:.2f} MS/s each, {stream_count * rate_hz * 4 / 1e6:.0f} MB/s in all"
    )
    values = {"rate_hz": rate_hz, "gaps": dict(gap_counts)}
    is_slow, max_gap_count = rate_hz < MIN_RATE_FRACTION * bench.sample_rate_hz, max(gap_counts.values(), default=0)
    if not is_slow and not gap_counts:
        return CheckResult("throughput", "pass", f"{summary}, with no gap", values=values)
    if not is_slow and max_gap_count < FAIL_GAP_COUNT:
        remedy = "close other programs, and keep the computer from saving power"
        return CheckResult("throughput", "warn", f"{summary}, with a gap at {', '.join(gap_counts)}", remedy, values)

    slow_names = [name for name, count in gap_counts.items() if count >= FAIL_GAP_COUNT]
    # An emulator in lock-step can be slower than the wall clock without losing samples.
    if (not is_slow or rig.level != "bench") and (max_gap_count >= MAX_GAP_COUNT or not slow_names):
        health = _try_lock(rig, bench, lock_duration_s)
        if health and not slow_names:
            remedy = "close other programs; physical radios would lose samples at this rate"
            return CheckResult("throughput", "warn", f"{summary}: the simulation waits for the host", remedy, values)
        if health and _is_continuous(health, slow_names):
            summary += f"; the status bit of {', '.join(slow_names)} is stuck, since the lock shows no gap"
            remedy = "update its firmware; until then, a lost lock may be blamed on the wrong radio"
            return CheckResult("throughput", "warn", summary, remedy, values)

    # Transmit writes are paced by receive reads, so a slow receiver makes every transmitter underflow.
    if rig.receiver.name in slow_names or is_slow:
        slow_names = [rig.receiver.name]
    elif len(slow_names) == len(rig.transmitters) > 1:
        slow_names = [f"{rig.receiver.name}, or whatever the transmitters share,"]
    summary = f"slow link: {', '.join(slow_names)} cannot keep up with {bench.sample_rate_hz / 1e6:g} MS/s"
    return CheckResult("throughput", "fail", summary, SLOW_LINK_REMEDY, values)


def _stream_zeros(rig: Rig, settings: RadioSettings) -> tuple[float, Counter[str]]:
    """Stream zeros on every transmitter for `DURATION_S`. Return the sample rate, and the gap counts by radio name."""
    receiver, zero_block = rig.receiver, np.zeros(BLOCK_SAMPLES, np.complex64)
    gap_counts: Counter[str] = Counter()
    receiver.flush()
    receiver.overflowed()
    times_s: list[float] = []
    while len(times_s) * settings.block_s < DURATION_S:
        for transmitter in rig.transmitters:
            for _ in range(1 if times_s else QUEUED_BLOCK_COUNT):
                transmitter.write(zero_block)
        receiver.read()
        times_s.append(time.monotonic())
        gap_counts.update(transmitter.name for transmitter in rig.transmitters if transmitter.underflowed())
        gap_counts.update([receiver.name] if receiver.overflowed() else [])
        has_measured_rate = rig.clock is not None or times_s[-1] - times_s[0] > DURATION_S
        if has_measured_rate and max(gap_counts.values(), default=0) >= MAX_GAP_COUNT:
            break
    if rig.clock:
        return settings.sample_rate_hz, gap_counts
    steady_times_s = times_s[len(times_s) // 4 :]  # The first blocks may have been buffered on the radio.
    block_s = float(np.polyfit(np.arange(len(steady_times_s)), steady_times_s, 1)[0])
    return BLOCK_SAMPLES / block_s, gap_counts


def _try_lock(rig: Rig, bench: RigBench, duration_s: float) -> Health | None:
    """Return the measurements of a lock of `duration_s`, or None if no lock can be acquired."""
    try:
        with create_link(replace(rig, mirrors=None, known_states=None), bench) as link:
            return link.measure_health(duration_s)
    except BenchError:
        return None


def _is_continuous(health: Health, radio_names: list[str]) -> bool:
    """Return whether the lock held and included `radio_names`. Any gap in their streams would have ended it."""
    undetected_names = {transmitter.name for transmitter in health.transmitters if not transmitter.is_detected}
    return not health.relock_count and undetected_names.isdisjoint(radio_names)
