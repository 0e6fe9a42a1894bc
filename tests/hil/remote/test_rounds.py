"""A server and its devices on emulated Plutos in lock-step.

A sum starts at a varying simulated time, so tests that bound its error use `measured` clocks, which vary little.
"""

import json
import subprocess
import sys

import numpy as np
import pytest

import airsum
from hil.bench.doctor.runner import diagnose_bench
from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.channel.independence import analyse
from hil.errors import BenchError, InputError
from hil.experiments.survey import take_survey
from hil.link import state_of
from hil.results.surveys import read_survey
from tests.hil.remote.support import TIMEOUT_S, DeviceThreads, compute_nmse_db, create_settings, get_results
from tests.manual import ROOT

pytestmark = [pytest.mark.needs("libiio0"), pytest.mark.usefixtures("long_timeouts")]

ROWS = np.random.default_rng(0).standard_normal((3, 4000)).astype(np.float32)
SCHEME = {"objective": "mse", "packing": "real"}
DEVICE_SCRIPT = """
import json, sys
import numpy as np
import airsum
from tests.remote_timeouts import extend_timeouts

extend_timeouts()
with airsum.join(json.loads(sys.argv[1])) as device:
    row = np.random.default_rng(0).standard_normal((3, 4000)).astype(np.float32)[device.index]
    layer = [row[:3000].reshape(30, 100), row[3000:].astype(np.float64)]
    update = {"layer": layer, "steps": np.array(10 * device.index)}
    print(device.send_update(update, weight=device.index + 1), "torch" in sys.modules)
"""


def test_three_device_processes_give_the_weighted_mean_in_their_form_without_pytorch(airsum_emulate, tmp_path):
    emulator = airsum_emulate(devices=3, mirrors={"count": 1}, clock="measured")
    server, device_settings = create_settings(emulator, tmp_path)
    with DeviceThreads() as stack:
        processes = []
        for settings in device_settings:
            command = [sys.executable, "-c", DEVICE_SCRIPT, json.dumps(settings)]
            processes.append(
                stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True))
            )
            stack.callback(processes[-1].kill)
        with airsum.connect(server, scheme=SCHEME) as air:
            mean = air.receive_mean()
        assert [process.communicate(timeout=TIMEOUT_S)[0] for process in processes] == ["True False\n"] * 3
    matrix, vector = mean["layer"]
    assert (matrix.shape, matrix.dtype, vector.dtype, mean["steps"]) == ((30, 100), np.float32, np.float64, 13)
    assert compute_nmse_db(np.r_[matrix.ravel(), vector], np.array([1, 2, 3]) @ ROWS / 6) < -25
    assert air.rounds[-1]["nmse_db"] is None
    assert not any(pluto.on_air for pluto in emulator.transmitters)


def test_slow_and_mismatched_devices_are_named_and_then_taken_back(airsum_emulate, tmp_path):
    server, device_settings = create_settings(airsum_emulate(devices=3, clock="measured"), tmp_path)
    with airsum.connect(server, scheme=SCHEME) as air, DeviceThreads() as threads:
        devices = threads.join_all(device_settings)
        futures = threads.send_all(devices[:2], ROWS[:2])
        with pytest.MonkeyPatch.context() as patch:
            wait_for_offers = air._fleet._wait_for_offers

            def wait_with_short_deadline(indices, task):
                wait_for_offers([0, 1], task)
                patch.setattr(air._fleet, "_deadline_s", 0.01)
                try:
                    return wait_for_offers(indices, task)
                finally:
                    patch.undo()

            patch.setattr(air._fleet, "_wait_for_offers", wait_with_short_deadline)
            assert compute_nmse_db(air.receive_mean(), ROWS[:2].mean(0)) < -25
        assert get_results(futures) == [True, True]
        assert air.rounds[-1]["absent_devices"] == [2]
        assert air.rounds[-1]["fault"] == "device 2 was left out: it sent no update within deadline_s"

        futures = threads.send_all(devices, [ROWS[0].reshape(2, -1), *ROWS[1:]])
        assert compute_nmse_db(air.receive_mean(), ROWS[1:].mean(0)) < -25
        assert get_results(futures) == [False, True, True]
        assert air.rounds[-1]["fault"].startswith("device 0 was left out: its update has other keys, shapes")

        assert not devices[0].send_update(100 * ROWS[0], timeout_s=0)
        futures = threads.send_all(devices, ROWS)
        with (device_server := air._fleet._server).changed:
            session = device_server.sessions[0]
            device_server.changed.wait_for(lambda: session.offer and session.offer.offer_number == 3, TIMEOUT_S)
        assert compute_nmse_db(air.receive_mean(), ROWS.mean(0)) < -25
        assert get_results(futures) == [True] * 3
        assert "absent_devices" not in air.rounds[-1]


@pytest.mark.parametrize(
    "keys",
    [
        {"compression": {"kind": "low_rank"}},
        {"scheme": "orthogonal"},
        {"scheme": "digital_sum"},
    ],
    ids=str,
)
def test_devices_encode_as_one_host_does(airsum_emulate, tmp_path, keys):
    matrices = [np.outer(row[:20], ROWS[2, :20]) for row in ROWS[:2]]
    with airsum.connect({"backend": "waveform", "devices": 2, "carrier_hz": 915e6}, **keys) as air:
        expected = air.mean(matrices)
    server, device_settings = create_settings(airsum_emulate(), tmp_path)
    with airsum.connect(server, **keys) as air, DeviceThreads() as threads:
        futures = threads.send_all(threads.join_all(device_settings), matrices)
        actual = air.receive_mean()
        assert get_results(futures) == [True, True]
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_server_cannot_make_a_device_upload_or_import(airsum_emulate, tmp_path):
    server, device_settings = create_settings(airsum_emulate(devices=1), tmp_path)
    with airsum.connect(server, scheme="ideal") as air, DeviceThreads() as threads:
        devices = threads.join_all(device_settings)
        futures = threads.send_all(devices, ROWS[:1])
        with pytest.raises(InputError, match="never upload their updates"):
            air.receive_mean()
        assert get_results(futures) == [False]

        (future,) = threads.send_all(devices, ROWS[:1])
        air._fleet.collect_updates(np.array([0]))
        with pytest.raises(BenchError, match="every device rejected the round: the server names 'mine:Scheme'"):
            air._fleet.begin_attempt(json.dumps({"scheme": {"kind": "mine:Scheme"}, "compression": {}}))
        with pytest.raises(InputError, match="allowed_imports"):
            future.result(TIMEOUT_S)


def test_privacy_of_a_device_file_adds_noise_and_its_budget_survives_a_restart(airsum_emulate, tmp_path):
    server, (settings,) = create_settings(airsum_emulate(devices=1), tmp_path)
    settings["privacy"] = {"epsilon": 1, "rounds": 1, "clip_norm": 1}
    with airsum.connect(server, scheme=SCHEME) as air:
        with DeviceThreads() as threads:
            devices = threads.join_all([settings])
            with pytest.raises(InputError, match="weight other than 1"):
                devices[0].send_update(ROWS[0], weight=60)
            futures = threads.send_all(devices, [np.zeros(4000)])
            # 3.73 is the analytic Gaussian mechanism's deviation for (1, 1e-5), from Balle and Wang, 2018.
            assert air.receive_mean().std() >= 3.73 * 0.9
            assert get_results(futures) == [True]
            assert air.rounds[-1]["epsilon"] == pytest.approx(1, rel=1e-6)
        with DeviceThreads() as threads:
            threads.send_all(threads.join_all([settings]), ROWS[:1])
            with pytest.raises(BenchError, match="has spent its budget"):
                air.receive_mean()


def test_device_refuses_a_carrier_outside_its_file_and_never_opens_its_radio(airsum_emulate, tmp_path):
    emulator = airsum_emulate(devices=1)
    server, (settings,) = create_settings(emulator, tmp_path)
    initial_hz = emulator.transmitters[0].value("out_altvoltage1_TX_LO_frequency")
    with (
        airsum.connect(server),
        pytest.raises(InputError, match="the server uses 915 MHz, but this device's carriers_hz are 868 MHz"),
        airsum.join(settings | {"carriers_hz": [868e6]}),
    ):
        pass
    assert emulator.transmitters[0].value("out_altvoltage1_TX_LO_frequency") == initial_hz


def test_doctor_checks_a_remote_bench(airsum_emulate, tmp_path, monkeypatch):
    monkeypatch.setattr("hil.bench.doctor.throughput.DURATION_S", 0.2)
    monkeypatch.setattr("hil.bench.doctor.runner.MONITOR_DURATION_S", 0.4)
    server, device_settings = create_settings(airsum_emulate(devices=1), tmp_path)
    with DeviceThreads() as threads:
        joining = threads.executor.submit(threads.join_all, device_settings)
        diagnosis = diagnose_bench(load_bench(server))
        joining.result(TIMEOUT_S)
    assert diagnosis.capability == "iq", diagnosis.check_results
    assert not [result for result in diagnosis.check_results if result.status == "fail"]


def test_doctor_names_a_device_that_has_not_joined(airsum_emulate, tmp_path):
    server, device_settings = create_settings(airsum_emulate(), tmp_path, deadline_s=0.01)
    with DeviceThreads() as threads:
        joining = threads.executor.submit(threads.join_all, device_settings[:1])
        (result,) = diagnose_bench(load_bench(server)).check_results
        joining.result(TIMEOUT_S)
    assert (result.status, result.summary) == ("fail", "1 of 2 devices have joined, but not device 1")


def test_survey_measures_the_true_gains_with_devices_that_rejoin_for_each_placement(airsum_emulate, tmp_path):
    emulator, survey_path = airsum_emulate(mirrors={"count": 1}, clock="measured"), tmp_path / "survey.nc"
    server, device_settings = create_settings(emulator, tmp_path)
    true_gains = []

    def move_antennas(placement):
        emulator.move_antennas(placement)
        true_gains.append(emulator.true_gains([0, 1]))

    with DeviceThreads() as threads:
        joining = threads.executor.submit(threads.join_all, device_settings)
        take_survey(server, survey_path, 2, average=1, move=move_antennas)
        joining.result(TIMEOUT_S)
    survey = read_survey(survey_path)
    actual, expected = survey.gains[:, 0, :, 0], np.array(true_gains)
    # Each radio has an unknown gain and carrier phase, which the ratio of two states cancels.
    assert actual[..., 1] / actual[..., 0] == pytest.approx(expected[..., 1] / expected[..., 0], rel=0.1)
    assert analyse(survey).verdict == "inconclusive"


def test_sounding_waits_for_the_devices_and_retunes_them(airsum_emulate, tmp_path):
    emulator = airsum_emulate(carriers_hz=[915e6, 925e6])
    server, device_settings = create_settings(emulator, tmp_path)
    with DeviceThreads() as threads, open_link(load_bench(server)) as link:
        joining = threads.executor.submit(threads.join_all, device_settings)
        sounding = link.sound(state_of(0, np.arange(2)), 1)
        joining.result(TIMEOUT_S)
        carriers_hz = [float(pluto.value("out_altvoltage1_TX_LO_frequency")) for pluto in emulator.transmitters]
    assert (np.abs(sounding.gains) ** 2 > 100 * sounding.gain_variance[:, None]).all()
    assert carriers_hz == pytest.approx([925e6] * 2, abs=1e5)
