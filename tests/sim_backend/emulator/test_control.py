"""The emulator's control commands, from Python and from the shell: moving antennas, injecting faults, unplugging."""

import json
import signal
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.errors import BenchError, InputError
from mirror_controller import MirrorError, SerialBank, StateLostError
from sim_backend.emulator.cli import main
from sim_backend.emulator.control import RemoteControl
from tests.command_line import call_main

EXECUTABLE = Path(sys.executable).with_name("airsum-emulate")
BENCH_DIRECTORY = files("hil.configs") / "benches"
NO_BOARD = ("--set", "mirrors.count=0")

needs_board = pytest.mark.needs("gcc", "libsimavr-dev")


@pytest.fixture
def create_gain_probe(connect_client):
    """Starts a constant carrier from transmitter 0, and returns a function that measures the channel gain."""

    def start_carrier(emulator):
        sender, receiver = connect_client(emulator.transmitters[0]).tune(), connect_client(emulator.receiver).tune()
        sender.send_command("OPEN cf-ad9361-dds-core-lpc 1024 00000003 CYCLIC")
        sender.push(np.full(1024, 2**14))
        return lambda: receiver.capture()[-1] / 1024

    return start_carrier


@needs_board
def test_firmware_pins_set_the_simulated_mirror_state(start_emulator, create_gain_probe):
    emulator = start_emulator(mirrors={"count": 3})
    measure_gain, gains = create_gain_probe(emulator), emulator.true_gains(range(8))[0]
    with SerialBank(emulator.pluto_bench()["mirrors"]["port"], count=3) as bank:
        for mask in (5, 2, 7):
            bank.apply(mask)
            assert measure_gain() == pytest.approx(gains[mask], abs=1e-3)
        emulator.plant({"kind": "dead_mirror", "mirror": 0})
        assert measure_gain() == pytest.approx(gains[6], abs=1e-3)
        emulator.plant({"kind": "board_reset"})
        assert measure_gain() == pytest.approx(gains[0], abs=1e-3)
        with pytest.raises(StateLostError):
            bank.apply(7)


@needs_board
def test_dead_board_keeps_its_port_but_does_not_reply_until_repaired(start_emulator):
    emulator = start_emulator(mirrors={"count": 3}, faults=[{"kind": "dead_board"}])
    with pytest.raises(MirrorError, match="answer"):
        SerialBank(emulator.board.port, count=3, connect_timeout_s=0.3)
    emulator.repair()
    with SerialBank(emulator.board.port, count=3) as bank:
        bank.apply(1)
    assert emulator.status()["mirror_mask"] == 1


def test_each_placement_has_its_own_reproducible_channel(start_emulator, create_gain_probe):
    emulator = start_emulator()
    measure_gain = create_gain_probe(emulator)
    initial_gain = measure_gain()
    assert emulator.move_antennas() == 1
    assert measure_gain() == pytest.approx(emulator.true_gains([0])[0, 0], abs=1e-3)
    assert abs(measure_gain() - initial_gain) > 0.01
    emulator.move_antennas(0)
    assert measure_gain() == initial_gain


def test_fault_starts_at_its_scheduled_time_and_ends_on_repair(start_emulator, create_gain_probe):
    emulator = start_emulator()
    measure_gain = create_gain_probe(emulator)
    emulator.plant({"kind": "dead_antenna", "radio": 0, "at_s": 1000})
    assert measure_gain()
    emulator.advance(1000)
    assert not measure_gain()
    emulator.repair()
    assert measure_gain()


def test_unplugged_radio_disconnects_clients_and_restarts_in_its_power_up_state(start_emulator, connect_client):
    emulator = start_emulator()
    pluto = emulator.transmitters[0]
    radio = connect_client(pluto).tune()
    radio.send_command("OPEN cf-ad9361-dds-core-lpc 1024 00000003 CYCLIC")
    emulator.unplug(0)
    assert radio.reader.readline() == connect_client(pluto).reader.readline() == b""
    assert not pluto.on_air
    assert connect_client(emulator.receiver).send_command("TIMEOUT 2500") == 0
    emulator.replug(0)
    assert pluto.on_air
    assert connect_client(pluto).read("ad9361-phy INPUT voltage0 sampling_frequency") == "30720000"
    assert connect_client(pluto).send_command("OPEN cf-ad9361-dds-core-lpc 1024 00000003 CYCLIC") == 0


def test_written_file_loads_as_a_pluto_bench(start_emulator, tmp_path):
    emulator = start_emulator({"shared_receiver": True}, devices=5, transmitters=2, target_snr_db=13)
    bench = load_bench(emulator.write(f"{tmp_path}/pluto.yaml"))
    assert (bench.backend, bench.devices, bench.target_snr_db, bench.carrier_hz) == ("pluto", 5, 13, 915e6)
    assert [entry.uri for entry in bench.transmitters] == [bench.receiver.uri, emulator.transmitters[1].uri]
    assert bench.receiver.uri.startswith("ip:127.0.0.1:")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fading": "slow"}, "unaware of training rounds"),
        ({"faults": [{"kind": "clipping", "round": 2}]}, "unaware of training rounds"),
        ({"carrier_hz": 10e9}, "a Pluto tunes"),
    ],
)
def test_unsupported_bench_is_rejected(start_emulator, overrides, message):
    with pytest.raises(InputError, match=message):
        start_emulator(**overrides)


def test_port_in_use_error_names_the_port(start_emulator):
    port = int(start_emulator().receiver.uri.rpartition(":")[2])
    with pytest.raises(InputError, match=f"cannot listen on port {port}"):
        start_emulator({"first_port": port})


def run_cli(*argv):
    return subprocess.run([EXECUTABLE, *argv], capture_output=True, text=True, timeout=120)


@pytest.fixture
def emulator_process(tmp_path):
    bench_path = tmp_path / "pluto.yaml"
    command = [EXECUTABLE, BENCH_DIRECTORY / "waveform.yaml", "--write", bench_path, *NO_BOARD]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Wrote") for line in process.stdout)
        yield process, bench_path
        process.kill()


@pytest.mark.slow
def test_control_commands_work_from_the_shell(emulator_process):
    _, bench_path = emulator_process
    assert run_cli("move", bench_path, "7").stdout == "placement 7\n"
    assert call_main(main, "plant", bench_path, "gain_step", "radio=receiver", "gain_db=-3").returncode == 0
    assert call_main(main, "unplug", bench_path, "2").returncode == 0
    status = json.loads(call_main(main, "status", bench_path).stdout)
    assert [fault["kind"] for fault in status["faults"]] == ["gain_step", "unplug"]
    assert [radio["plugged_in"] for radio in status["radios"]] == [True, True, True, False, True]
    assert call_main(main, "replug", bench_path, "2").returncode == 0
    assert len(RemoteControl(bench_path).status()["faults"]) == 1
    assert call_main(main, "repair", bench_path).returncode == 0
    assert not RemoteControl(bench_path).status()["faults"]
    rejected_result = run_cli("unplug", bench_path, "9")
    assert (rejected_result.returncode, rejected_result.stderr) == (
        2,
        "airsum-emulate: there is no transmitter 9; they are numbered 0 to 3\n",
    )


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_causes_a_clean_exit(emulator_process, signal_number):
    process, bench_path = emulator_process
    process.send_signal(signal_number)
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
    with pytest.raises(BenchError, match="does not respond"):
        RemoteControl(bench_path).status()


def test_invalid_input_prints_one_error_line_and_overwrites_no_file(tmp_path):
    user_file = tmp_path / "bench.yaml"
    user_file.write_text("backend: pluto\n")
    for argv, message in (
        ((BENCH_DIRECTORY / "waveform.yaml", "--write", user_file), "was not written by airsum-emulate"),
        ((BENCH_DIRECTORY / "paper.yaml", "--write", tmp_path / "new.yaml"), "serves a waveform bench"),
        ((BENCH_DIRECTORY / "waveform.yaml", "--write", tmp_path / "no" / "new.yaml"), "there is no directory"),
        (("status", user_file), "was not written by airsum-emulate"),
    ):
        result = call_main(main, *argv)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["backend: pluto\n"]
