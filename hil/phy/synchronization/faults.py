"""The causes of physical-layer faults, with their messages and remedies."""

from dataclasses import dataclass
from enum import Enum


class Cause(Enum):
    """Each member has a message, with placeholders for the radios' names, and a remedy."""

    NOT_DETECTED = "{receiver} cannot hear {transmitters}", "check the antennas, cables and gains"
    NO_STREAM = (
        "{receiver} could not find an unbroken stream from {transmitters}",
        "check the antennas, raise latency_s or lower sample_rate_hz",
    )
    NO_PILOTS = "{receiver} could not follow the pilots of {transmitters}", "check the antennas, gains and USB links"
    SLIP = (
        "{receiver} could not keep the lock on {transmitters}: a stream slipped, a carrier jumped or a signal dropped",
        "check the USB links and the antennas",
    )
    UNDIAGNOSED_LOSS = (
        "{receiver} has lost the signal of {transmitters}",
        "the cause is unknown until the link has tried to lock again",
    )
    DROPOUT = "the pilots of {transmitters} keep dropping out", "check the cable and the antenna"
    UNDERFLOW = "{transmitters} underflowed, so the host is too slow", "raise latency_s or lower sample_rate_hz"
    OVERFLOW = "{receiver} overflowed, so the host or its USB link is too slow", "lower sample_rate_hz"
    CLIPPING = "{receiver} clips", "lower its gain, or look for a strong interferer"
    INTERFERENCE = "{receiver} hears interference", "try another carrier_hz, which `airsum scan` can suggest"
    ECHOES = (
        "the echoes of {transmitters} are too long or too strong for the equalizer",
        "lower sample_rate_hz, or move the antennas closer together",
    )
    DISTORTION = (
        "the radios distort their own signals, by phase noise, I/Q images or saturation",
        "lower the transmitters' gains",
    )
    LATE_BOARD = "the mirror board answers too late", "raise mirror_guard_s"
    LATE_CORRECTION = "corrections reach the devices too late", "raise latency_s, or use a network with less delay"
    BOARD_RESET = "the mirror board keeps resetting", "check its cable and power"
    GAIN_STEPS = (
        "the gain of {transmitters} keeps jumping after the mirrors should have settled",
        "check the mirrors and the antennas, and raise mirror_guard_s",
    )

    GAIN_JUMP = "the gain of {transmitters} has jumped", "check the antenna and its cable, and keep people away from it"
    CARRIER_JUMP = (
        "the carrier of {transmitters} jumps or strays by more than 30 degrees",
        "let the radio warm up out of draughts, lower latency_s, or feed all radios one clock",
    )

    def __init__(self, what: str, remedy: str) -> None:
        self.template, self.remedy = what, remedy


@dataclass(frozen=True)
class Fault:
    cause: Cause
    suspect_indices: tuple[int, ...]
    """The indices of the suspected transmitters, if any."""
    summary: str
    """What happened, with the radios' names."""

    def __str__(self) -> str:
        return f"{self.summary}; {self.cause.remedy}"
