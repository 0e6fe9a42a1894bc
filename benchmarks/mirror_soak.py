"""Soak test of driver and firmware on a noisy line, with resets: python benchmarks/mirror_soak.py [--pty]"""

import argparse
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from mirror_controller import MirrorError, SerialBank, StateLostError
from mirror_controller.port import SerialPort
from sim_backend.mirror_board import Chip, SimulatedBoard
from sim_backend.mirror_board.ports import ChipPort, NoisyPort

FAULT_RATES = {0.0: 0.3, 0.003: 0.3, 0.01: 0.25, 0.03: 0.14, 0.1: 0.008, 0.5: 0.002}
"""Maps a fault probability per byte, in each direction, to the fraction of commands sent at that rate."""
RESET_PROBABILITY = 0.02
"""Probability of a reset before a command, and also of a reset during a command."""


@dataclass
class SoakStatistics:
    """Event counts. The field names are the printed labels."""

    commands: int = 0
    faults: int = 0
    resets: int = 0
    returned: int = 0
    state_lost: int = 0
    timed_out: int = 0
    longest_call_s: float = 0.0
    returned_on_wrong_pins: int = 0
    unasked_masks: int = 0
    unreported_resets: int = 0
    false_alarms: int = 0


class PinMonitor:
    """Checks the driver's results against the latched pins, independently of the protocol."""

    def __init__(self) -> None:
        self.statistics = SoakStatistics()
        self.pins = 0
        self.requested_masks = {0}
        """The masks requested by the last successful `apply` and since then. Any of them may still be latched."""
        self.last_apply_succeeded = False
        self.was_reset = False

    def on_latch(self, pins: int) -> None:
        self.pins = pins
        if pins not in self.requested_masks and not (pins == 0 and self.was_reset):
            self.statistics.unasked_masks += 1

    def record_reset(self) -> None:
        self.statistics.resets += 1
        self.was_reset = True

    def apply_and_check(self, bank: SerialBank, mask: int, now_s: Callable[[], float]) -> None:
        """Apply `mask` to `bank`, and count the outcome."""
        statistics, start_s = self.statistics, now_s()
        statistics.commands += 1
        self.requested_masks.add(mask)
        try:
            bank.apply(mask)
        except StateLostError:
            statistics.state_lost += 1
            statistics.false_alarms += not self.was_reset
            self.last_apply_succeeded = False
        except MirrorError:
            statistics.timed_out += 1
            self.last_apply_succeeded = False
        else:
            statistics.returned += 1
            statistics.returned_on_wrong_pins += self.pins != mask
            statistics.unreported_resets += self.last_apply_succeeded and self.was_reset
            self.requested_masks, self.last_apply_succeeded, self.was_reset = {mask}, True, False
        statistics.longest_call_s = max(statistics.longest_call_s, now_s() - start_s)


def run_soak_test(command_count: int, seed: int, *, pty: bool = False) -> SoakStatistics:
    """Send `command_count` random masks. With `pty`, time is real, and resets occur only between commands."""
    rng, monitor = random.Random(seed), PinMonitor()
    with ExitStack() as stack:
        board = stack.enter_context((SimulatedBoard if pty else Chip)(on_latch=monitor.on_latch))
        port = SerialPort(board.port) if pty else ChipPort(board)
        noisy_port = NoisyPort(port, random.Random(rng.random()))
        bank = stack.enter_context(SerialBank(noisy_port, settle_s=0, rng=random.Random(rng.random())))
        for _ in range(command_count):
            [noisy_port.fault_rate] = rng.choices(list(FAULT_RATES), list(FAULT_RATES.values()))
            if rng.random() < RESET_PROBABILITY:
                monitor.record_reset()
                board.reset()
            if not pty and rng.random() < RESET_PROBABILITY:
                monitor.record_reset()
                port.reset_after_s = rng.uniform(0, 1e-3)  # From the command's first bit until after its reply.
            monitor.apply_and_check(bank, rng.getrandbits(16), noisy_port.get_time_s)
        monitor.statistics.faults = noisy_port.fault_count
    return monitor.statistics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pty", action="store_true", help="go through pyserial and a pseudo-terminal, in real time")
    arguments = parser.parse_args()
    for name, value in vars(run_soak_test(arguments.commands, arguments.seed, pty=arguments.pty)).items():
        print(f"{name.replace('_', ' '):24}{value:>10g}")
