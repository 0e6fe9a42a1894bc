import json
import re

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hil.channel.occupancy import estimate_noise_floor, find_runs
from hil.cli.main import build_app
from hil.errors import InputError
from hil.experiments.scan import scan_band
from sim_backend.emulator.emulator import Emulator

BENCH = {"backend": "waveform", "devices": 2, "carrier_hz": 915e6}
SUB_BAND_HZ = 62.5e3
BURST_INTERFERER = {
    "kind": "interferer",
    "carrier_hz": 912.2e6,
    "bandwidth_hz": 2e6,
    "duration_s": 0.002,
    "every_s": 0.01,
}


def assert_signal_matches(signal, from_hz, to_hz, duty_cycle):
    """The tolerances allow for window leakage into one sub-band, and for burst edges in a 0.128 ms slice."""
    assert (signal.from_hz, signal.to_hz) == pytest.approx((from_hz, to_hz), abs=1.5 * SUB_BAND_HZ)
    assert signal.duty_cycle == pytest.approx(duty_cycle, rel=0.15)


@pytest.mark.needs("libiio0")
@pytest.mark.parametrize("shared_receiver", [False, True])
def test_plutos_detect_an_interferer_with_every_transmit_oscillator_off(shared_receiver):
    with Emulator(BENCH | {"faults": [BURST_INTERFERER]}, lock_step=True, shared_receiver=shared_receiver) as emulator:
        radios, on_air = [emulator.receiver, *emulator.transmitters], []
        assert all(radio.on_air for radio in radios)  # As Plutos are after power-up.
        result = scan_band(
            emulator.pluto_bench(),
            910e6,
            916e6,
            dwell_s=0.2,  # Each capture spans ten bursts. With five, one more or less would exceed the tolerance.
            on_channel=lambda _: on_air.append([radio.on_air for radio in radios]),
        )
        assert np.shape(on_air) == (7, 3)
        assert not np.any(on_air)
        assert not any(radio.on_air or radio.bursts_hz for radio in radios)
        for radio in set(radios) - {emulator.receiver}:
            assert ("out_altvoltage1_TX_LO_powerdown", "0") not in radio.writes
        with pytest.raises(InputError, match=r"can scan from 325\.125 to 3799\.875 MHz, not from 0\.000902 to"):
            scan_band(emulator.pluto_bench(), 902, 928)
    (signal,) = result.occupancy.signals
    assert_signal_matches(signal, 911.2e6, 913.2e6, 0.2)
    assert (result.level, result.occupancy.suggested_hz[0]) == ("emulated", 915e6)


@pytest.mark.parametrize("offset_hz", [0, 125e3, -125e3, 300e3, 499e3])
@pytest.mark.parametrize("power_db", [-30, 20])
def test_a_tone_at_any_offset_is_detected_once_and_without_its_image(offset_hz, power_db):
    tone = {"kind": "interferer", "duration_s": None, "offset_hz": offset_hz, "power_db": power_db}
    bench = BENCH | {"faults": [tone], "impairments": {"image_dbc": -25}}
    (signal,) = scan_band(bench, 914e6, 917e6, dwell_s=0.05).occupancy.signals
    assert (signal.from_hz + signal.to_hz) / 2 == pytest.approx(915e6 + offset_hz, abs=SUB_BAND_HZ)
    assert signal.level_dbfs == pytest.approx(power_db - 26, abs=2.5)


def test_a_continuous_wideband_signal_does_not_raise_the_noise_floor():
    wideband_interferer = {"kind": "interferer", "duration_s": None, "bandwidth_hz": 4.5e6, "power_db": -15}
    result = scan_band(BENCH | {"faults": [wideband_interferer]}, 912e6, 919e6, dwell_s=0.02).occupancy
    assert result.noise_dbfs == pytest.approx(-26 - 35, abs=1)
    assert_signal_matches(*result.signals, 912.75e6, 917.25e6, 1)
    assert sorted(result.suggested_hz) == [912e6, 918e6, 919e6]


@pytest.mark.parametrize("power_db", [-25, 0, 20])
@pytest.mark.parametrize("duty_cycle", [0.2, 0.5, 0.9])
def test_bursts_that_fill_the_band_have_their_duty_cycle_above_the_true_noise_floor(power_db, duty_cycle):
    wifi = BURST_INTERFERER | {
        "carrier_hz": 915e6,
        "bandwidth_hz": 16.6e6,
        "duration_s": duty_cycle / 100,
        "power_db": power_db,
    }
    occupancy = scan_band(BENCH | {"faults": [wifi]}, 915e6, 916e6, dwell_s=0.1).occupancy
    assert occupancy.noise_dbfs == pytest.approx(-26 - 35, abs=1)
    assert [channel.duty_cycle for channel in occupancy.channels] == pytest.approx([duty_cycle] * 2, abs=0.07)
    assert_signal_matches(*occupancy.signals, 914.5e6, 916.5e6, duty_cycle)


@given(st.integers(0, 1000), st.floats(0, 0.95), st.floats(6, 60), st.integers(0, 6))
def test_the_noise_floor_ignores_bursts_and_continuous_signals(seed, duty_cycle, inr_db, occupied_count):
    cell_powers = np.random.default_rng(seed).gamma(4, 1 / 4, (2000, 12))
    cell_powers[: int(duty_cycle * 2000)] *= 10 ** (inr_db / 10)
    cell_powers[:, :occupied_count] *= 30
    assert estimate_noise_floor(cell_powers) == pytest.approx(1, rel=0.25)


def test_the_scan_command_prints_and_plots_the_occupancy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench.yaml").write_text(yaml.safe_dump(BENCH | {"faults": [BURST_INTERFERER]}))
    command = ["scan", "--bench", "bench.yaml", "--from", "912e6", "--dwell", "0.04"]
    build_app()([*command, "--to", "913e6"], standalone_mode=False)
    assert "No channel is free" in capsys.readouterr().out
    page = (tmp_path / "scan.html").read_text()
    assert page.count("image/svg+xml") == 2
    assert re.search(r"Bench: bench\.yaml.* Dwell: 0\.04\d* s", page)
    build_app()([*command, "--to", "914e6", "--json"], standalone_mode=False)
    printed = json.loads(capsys.readouterr().out)
    assert [round(channel["duty_cycle"], 1) for channel in printed["channels"]] == [0.2, 0.2, 0]
    assert printed["suggested_hz"] == [914e6]
    with pytest.raises(InputError, match="is also an input"):
        build_app()([*command, "--to", "914e6", "--out", "bench.yaml"], standalone_mode=False)


@pytest.mark.parametrize(
    ("bench", "from_hz", "to_hz", "dwell_s", "message"),
    [
        ({"backend": "symbol", "devices": 2}, 902e6, 928e6, 0.1, "no receiver"),
        (BENCH, 928e6, 902e6, 0.1, "at most --to"),
        (BENCH, float("nan"), 902e6, 0.1, "at most --to"),
        (BENCH, 902e6, 928e6, 0, "--dwell"),
        (BENCH, 902e6, 928e9, 0.1, "too many"),
        (BENCH, 902, 928, 0.1, "in hertz"),
    ],
)
def test_invalid_scan_arguments_are_rejected(bench, from_hz, to_hz, dwell_s, message):
    with pytest.raises(InputError, match=message):
        scan_band(bench, from_hz, to_hz, dwell_s=dwell_s)


@given(st.lists(st.booleans()))
def test_runs_cover_the_true_values_and_are_never_adjacent(flags):
    runs = find_runs(np.array(flags, dtype=bool))
    assert [index for run in runs for index in range(*run)] == [index for index, flag in enumerate(flags) if flag]
    assert (np.diff(np.ravel(runs)) > 0).all()
