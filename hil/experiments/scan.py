"""Measures the occupancy of a frequency band, to find a free carrier."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hil.bench.settings import RigBench, load_bench
from hil.channel.occupancy import LO_OFFSETS, Capture, Occupancy, compute_occupancy
from hil.errors import InputError
from hil.link import Level
from hil.settings import FileOrContent, Overrides

DEFAULT_DWELL_S = 0.41
"""With this dwell time, each of a channel's two captures spans two Wi-Fi beacon intervals."""
MAX_SAMPLES = 2e9
"""The limit for a whole scan. At this limit, the measured powers take 750 MB."""
MAX_CAPTURE_SAMPLES = 2e7


@dataclass(frozen=True)
class ScanResult:
    """A band's measured occupancy, with the conditions of the measurement."""

    level: Level
    receiver_name: str
    width_hz: float
    dwell_s: float
    """The time spent on each channel, after rounding up to whole blocks."""
    bench_name: str
    occupancy: Occupancy


def scan_band(
    bench: FileOrContent,
    from_hz: float,
    to_hz: float,
    *,
    dwell_s: float = DEFAULT_DWELL_S,
    overrides: Overrides | None = None,
    on_channel: Callable[[float], None] | None = None,
) -> ScanResult:
    """Capture samples on carriers that are one sample rate apart. Nothing is transmitted.

    Args:
        bench: A path or a dict. The bench must have radios.
        from_hz: The first carrier.
        to_hz: The upper limit of the last carrier.
        dwell_s: The capture time for each carrier.
        overrides: Changes to the bench, by dotted key.
        on_channel: Called after each channel with the completed fraction of the scan.
    """
    settings = load_bench(bench, overrides)
    if not isinstance(settings, RigBench):
        raise InputError(f"a {settings.backend} bench has no receiver to scan with; try `backend: waveform`")
    width_hz = settings.sample_rate_hz
    channel_count = _count_channels(from_hz, to_hz, width_hz, dwell_s)
    carriers_hz, block_count = (
        from_hz + width_hz * np.arange(channel_count),
        math.ceil(dwell_s / len(LO_OFFSETS) / settings.block_s),
    )
    captures = []
    with settings.open_scan_receiver() as listener:
        lo_offsets_hz = np.multiply(LO_OFFSETS, width_hz)
        low_hz, high_hz = np.subtract(listener.range_hz, lo_offsets_hz).tolist()
        if from_hz < low_hz or carriers_hz[-1] > high_hz:
            raise InputError(
                f"{listener.name} can scan from {low_hz / 1e6:.10g} to {high_hz / 1e6:.10g} MHz, not from "
                f"{from_hz / 1e6:.10g} to {to_hz / 1e6:.10g} MHz; give --from and --to in hertz, such as 902e6"
            )
        for carrier_hz in carriers_hz.tolist():
            captures.append(
                [
                    Capture.from_samples(listener.capture(carrier_hz + offset * width_hz, block_count))
                    for offset in LO_OFFSETS
                ]
            )
            if on_channel:
                on_channel(len(captures) / channel_count)
    return ScanResult(
        level=listener.level,
        receiver_name=listener.name,
        width_hz=width_hz,
        dwell_s=len(LO_OFFSETS) * block_count * settings.block_s,
        bench_name=str(bench) if isinstance(bench, str | Path) else f"a {settings.backend} bench",
        occupancy=compute_occupancy(carriers_hz, width_hz, captures),
    )


def _count_channels(from_hz: float, to_hz: float, width_hz: float, dwell_s: float) -> int:
    if not 0 < from_hz <= to_hz < math.inf:
        raise InputError(f"--from must be above 0 and at most --to, but they are {from_hz:g} and {to_hz:g}")
    if not 0 < dwell_s * width_hz <= len(LO_OFFSETS) * MAX_CAPTURE_SAMPLES:
        max_dwell_s = len(LO_OFFSETS) * MAX_CAPTURE_SAMPLES / width_hz
        raise InputError(
            f"--dwell must be above 0 and at most {max_dwell_s:.3g} s at this sample rate, not {dwell_s:g}"
        )
    channel_count = math.floor((to_hz - from_hz) / width_hz + 1e-6) + 1
    if channel_count * max(dwell_s * width_hz, 1e5) > MAX_SAMPLES:
        raise InputError(
            f"{channel_count:,} channels of {dwell_s:g} s each are too many; narrow the band or shorten --dwell"
        )
    return channel_count
