"""An emulated bench: Plutos on loopback ports, and the mirror board's firmware on a pseudo-terminal."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from hil.arrays import Complexes, Ints
from hil.bench.settings import Bench, load_bench, parse_bench
from hil.errors import InputError
from hil.radios.diversity import DiversitySettings
from hil.radios.settings import RadioSettings
from hil.radios.streams import BLOCK_SAMPLES
from hil.seeds import create_rng
from hil.settings import Source
from sim_backend.emulator import bench_file, control
from sim_backend.emulator.board import FaultInjectionBoard
from sim_backend.emulator.hardware.front_end import NOMINAL_RX_GAIN_DB, NOMINAL_TX_GAIN_DB
from sim_backend.emulator.hardware.streams import Stream
from sim_backend.emulator.hardware.transceiver import AD9364
from sim_backend.emulator.iiod import Session
from sim_backend.emulator.pacer import LEAD_BUFFER_COUNT, Pacer
from sim_backend.emulator.pluto import EmulatedPluto
from sim_backend.emulator.server import HOST, Server
from sim_backend.waveform import faults
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.bench import WaveformBench

NO_ROUNDS_REASON = "emulated radios are unaware of training rounds"


def _load_emulable_bench(bench: Bench | Mapping[str, Any] | Path | str) -> WaveformBench:
    """Load `bench`, and raise `InputError` unless it is a waveform bench that can be emulated."""
    if isinstance(bench, Mapping):
        bench = parse_bench({"backend": "waveform", **bench}, Source.from_python())
    elif not isinstance(bench, Bench):
        bench = load_bench(bench)
    if not isinstance(bench, WaveformBench):
        raise InputError(f"backend: the emulator serves a waveform bench, not a {bench.backend} one")
    if bench.fading != "static":
        raise InputError(
            f"fading: must be static here, since {NO_ROUNDS_REASON}; move the antennas to change the channel"
        )
    if any(fault.round is not None for fault in bench.faults):
        raise InputError(f"faults: give at_s alone, since {NO_ROUNDS_REASON}")
    if bench.known_states is not None and len(bench.known_states) < 2**bench.mirrors.count:
        raise InputError("survey: the emulator needs every mirror state, since its board accepts any mask")
    for carrier_hz in bench.all_carriers_hz:
        if not AD9364.min_rx_hz <= carrier_hz <= AD9364.max_carrier_hz:
            key = "carriers_hz" if bench.carriers_hz else "carrier_hz"
            raise InputError(f"{key}: a Pluto tunes from 70e6 to 6e9 at most, not {carrier_hz:g}")
    return bench


def _warm_up_caches(bench: WaveformBench) -> None:
    """Fill the simulator's caches on a temporary bench. Filling them during streaming would stall the streams."""
    with bench.model_copy(update={"faults": ()}).open(0) as rig:
        rig.transmitters[0].write(np.ones(BLOCK_SAMPLES, np.complex64))
        rig.receiver.read()


class Emulator:
    """Serves a waveform bench as Plutos, from threads of this process, until it is closed.

    Args:
        bench: The waveform bench, as a file, a mapping of its keys or a settings model.
        seed: Seeds the channel, the oscillators and the noise.
        lock_step: Whether simulated time pauses until clients supply or read their samples.
        shared_receiver: Whether transmitter 0's Pluto is also the receiver.
        first_port: The receiver's TCP port; the transmitters use the following ones. By default, free ports are used.
    """

    def __init__(
        self,
        bench: Bench | Mapping[str, Any] | Path | str,
        *,
        seed: int = 0,
        lock_step: bool = False,
        shared_receiver: bool = False,
        first_port: int | None = None,
    ) -> None:
        self.bench = _load_emulable_bench(bench)
        self.lock_step = lock_step
        _warm_up_caches(self.bench)
        self._air = air = SimulatedAir(self.bench, seed, shared_receiver=shared_receiver)
        self._pacer = Pacer(air, self._list_streams, lock_step=lock_step)
        self._plutos = [EmulatedPluto(air, radio, self._pacer) for radio in air.radios]
        self.transmitters = self._plutos[: len(air.transmitters)]
        self.receiver = self._plutos[air.receiver.radio_index]
        self._ports: dict[EmulatedPluto, int] = {}
        self._usb_rng = create_rng(seed, "mirror delay")
        self._board_future: Future[None] | None = None
        self.board: FaultInjectionBoard | None = None
        with ExitStack() as stack:
            if self.bench.mirrors.count:
                self.board = stack.enter_context(
                    FaultInjectionBoard(self.bench.mirrors.count, on_latch=self._handle_latch)
                )
            self._board_executor = stack.enter_context(ThreadPoolExecutor(1))
            self._server = stack.enter_context(closing(Server(self._pacer)))
            for index, pluto in enumerate(dict.fromkeys([self.receiver, *self.transmitters])):
                self._ports[pluto] = self._server.listen(
                    partial(Session.run, pluto), first_port + index if first_port else 0
                )
                pluto.uri = f"ip:{HOST}:{self._ports[pluto]}"
            air.on_fault = self._handle_fault
            self.advance(0.0)
            self._server.start()
            self.control_port = stack.enter_context(control.serve_commands(self))
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def pluto_bench(self) -> dict[str, Any]:
        """Return the settings of a `backend: pluto` file for this bench."""
        bench_settings = {"backend": "pluto"} | self.bench.model_dump(
            include={*RadioSettings.model_fields}, exclude_none=True
        )
        bench_settings |= self.bench.model_dump(
            mode="json", include={*DiversitySettings.model_fields}, exclude_defaults=True
        )
        if self._pacer.lock_step:  # The simulation may be this far ahead of a host that is slow to fetch its samples.
            bench_settings["mirror_guard_s"] = round(
                min(self.bench.mirror_guard_s + (LEAD_BUFFER_COUNT + 1) * self.bench.block_s, 1), 6
            )
        if self.bench.devices > len(self.transmitters):
            bench_settings["devices"] = self.bench.devices
        bench_settings["receiver"] = {"uri": self.receiver.uri, "gain_db": NOMINAL_RX_GAIN_DB}
        bench_settings["transmitters"] = [
            {"uri": pluto.uri, "gain_db": NOMINAL_TX_GAIN_DB} for pluto in self.transmitters
        ]
        if self.board:
            bench_settings["mirrors"] = {"count": self.bench.mirrors.count, "port": self.board.port}
        return bench_settings

    def write(self, path: Path | str) -> Path:
        """Write the `backend: pluto` file, through which `RemoteControl` can also find this emulator."""
        path = Path(path)
        bench_file.validate_destination(path)
        bench_file.write_bench_file(path, self.pluto_bench(), self.control_port)
        return path

    def move_antennas(self, placement: int | None = None) -> int:
        """Move the antennas to `placement`, by default the next, and return its index. The first is 0."""
        with self._lock_for_command() as air:
            return air.move_antennas(placement)

    def plant(self, fault: faults.Fault | Mapping[str, Any]) -> None:
        """Inject `fault`, one of the waveform bench's faults. Its `at_s` is relative to the current simulated time."""
        if (fault.round if isinstance(fault, faults.Fault) else dict(fault).get("round")) is not None:
            raise InputError(f"give the fault at_s alone, since {NO_ROUNDS_REASON}")
        with self._lock_for_command() as air:
            air.plant(fault)

    def repair(self) -> None:
        """End every persistent fault, and cancel the scheduled ones."""
        with self._lock_for_command() as air:
            air.repair()

    def unplug(self, radio: faults.RadioName) -> None:
        """Drop the connections of `radio`, a transmitter's index or `receiver`, and power it off."""
        self.plant({"kind": "unplug", "radio": radio})

    def replug(self, radio: faults.RadioName) -> None:
        """Reconnect `radio` at the same address, in its power-up state."""
        unplug_fault = faults.parse_fault({"kind": "unplug", "radio": radio})
        assert isinstance(unplug_fault, faults.Unplug)
        faults.validate_fault_targets(unplug_fault, len(self.transmitters), 0)
        with self._lock_for_command() as air:
            air.repair(
                lambda fault: (
                    isinstance(fault, faults.Unplug) and air.get_radio(fault.radio) is air.get_radio(unplug_fault.radio)
                )
            )

    def advance(self, duration_s: float) -> None:
        """Advance simulated time by `duration_s` instantly, so that unserviced streams underflow and overflow."""
        with self._lock_for_command():
            self._pacer.skip(duration_s)

    def true_gains(self, states: Sequence[int] | Ints) -> Complexes:
        """Return the true channel gains at this placement, for scoring, (transmitter_count, len(states)).

        They do not depend on the radios' settings.
        """
        with self._pacer:
            return self._air.true_gains(states)

    def status(self) -> dict[str, Any]:
        """Return the simulated time, CPU time, placement, mirror state, active faults and each radio's status."""
        with self._pacer:
            return {
                **self._air.get_status(),
                "cpu_s": time.process_time(),
                "radios": [
                    {"uri": pluto.uri, "plugged_in": pluto.plugged_in, "on_air": pluto.on_air} for pluto in self._ports
                ],
            }

    @contextmanager
    def _lock_for_command(self) -> Iterator[SimulatedAir]:
        """Lock the simulator for a control command, then wait until it has taken effect on the mirror board."""
        with self._pacer:
            yield self._air
        if self._board_future:
            self._board_future.result()

    def _list_streams(self) -> list[Stream]:
        return [stream for pluto in self._plutos for stream in (pluto.adc, pluto.dac)]

    def _handle_latch(self, pins: int) -> None:
        if not self._pacer.lock_step:
            time.sleep(self.bench.impairments.mirror_jitter_s * self._usb_rng.random())
        with self._pacer:
            self._air.latch_mirrors(pins)

    def _handle_fault(self, fault: faults.Fault) -> None:
        # The board may be blocked on the lock that this thread holds, so a worker thread updates it.
        if self.board and isinstance(fault, faults.BoardReset):
            self._board_future = self._board_executor.submit(self.board.reset)
        if self.board and isinstance(fault, faults.DeadBoard):
            self._board_future = self._board_executor.submit(
                self.board.set_dead, self._air.has_active_fault(faults.DeadBoard)
            )
        for pluto, port in self._ports.items():
            is_unplugged = self._air.is_unplugged(pluto.radio)
            if is_unplugged and pluto.plugged_in:
                pluto.power_off()
                self._server.disconnect_clients(port)
            elif not is_unplugged and not pluto.plugged_in:
                pluto.power_on()
