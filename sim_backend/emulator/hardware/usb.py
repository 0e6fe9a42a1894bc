"""The latency and throughput model of one Pluto's USB link."""

ROUND_TRIP_S = 1e-3
TO_RADIO_BYTES_PER_S, FROM_RADIO_BYTES_PER_S = 17e6, 20e6
"""The low ends of the ranges that users of Plutos report."""


class UsbLink:
    """The link that both streams share, one buffer at a time. Commands are short enough not to be queued."""

    def __init__(self) -> None:
        self._busy_until_s = 0.0

    def schedule_transfer(self, ready_s: float, byte_count: int, *, to_radio: bool) -> float:
        """Schedule `byte_count` bytes that are ready at `ready_s`, and return the time at which their transfer ends."""
        duration_s = byte_count / (TO_RADIO_BYTES_PER_S if to_radio else FROM_RADIO_BYTES_PER_S)
        self._busy_until_s = max(self._busy_until_s, ready_s) + duration_s
        return self._busy_until_s
