"""The physical layer on simulated radios, which share none of its signal processing."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from hil.bench.opening import open_link
from hil.bench.settings import parse_bench
from hil.errors import BenchError, InputError
from hil.link import Burst
from hil.phy.link import RadioLink
from hil.phy.transport.manifest import Manifest
from hil.phy.transport.receiver import decode
from hil.settings import Source
from hil.updates import Dense
from tests.hil.phy.support import SumRunner, compute_nmse_db, generate_rows, load_waveform_bench

LENGTH = 101_770
SHORT_LENGTH = 9_000
TWO_STATES = {"count": 1, "model": "independent"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clock", "device_count", "limit_db"), [("shared", 8, -33), ("tcxo", 8, -32), ("stock", 4, -27)]
)
def test_heavy_tailed_rows_sum_coherently_with_each_clock(clock, device_count, limit_db):
    rows = np.random.default_rng(0).standard_t(2.5, (device_count, LENGTH)).astype(np.float32)
    with open_link(load_waveform_bench(clock=clock, devices=device_count)) as link:
        runner = SumRunner(link)
        assert runner.run_round(rows) < limit_db
    assert runner.aggregate.cost.resends == 0
    assert max(runner.aggregate.metrics["angle_error_deg"]) < {"shared": 1, "tcxo": 5, "stock": 15}[clock]
    predicted_db = 10 * np.log10(runner.aggregate.predicted_error / np.mean(rows.mean(axis=0) ** 2))
    # With stock clocks the error is the fourth power of a few angles, so it varies widely between bursts.
    assert runner.nmse_db == pytest.approx(predicted_db, abs=4 if clock == "stock" else 1.5)
    assert runner.nmse_estimate_error_db == pytest.approx(0, abs=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(("snr_db", "packing", "transmitter_count"), [(35, "real", 4), (13, "iq", 4), (20, "real", 1)])
def test_nmse_without_impairments_matches_the_symbol_bench(snr_db, packing, transmitter_count):
    """The same seed gives both benches the same channel. The noise powers of time slots add."""
    rows, mirrors = generate_rows(transmitter_count, SHORT_LENGTH), {"count": 2, "model": "coupled"}
    overrides = {
        "backend": "symbol",
        "devices": transmitter_count,
        "max_power": 10 ** (snr_db / 10),
        "mirrors": mirrors,
    }
    with open_link(parse_bench(overrides | {"channel_knowledge": "perfect"}, Source.from_python())) as link:
        symbol_runner = SumRunner(link, packing=packing)
        symbol_runner.run_round(rows)
    with open_link(
        load_waveform_bench(impairments=False, snr_db=snr_db, devices=transmitter_count, mirrors=mirrors)
    ) as link:
        measured_db = SumRunner(link, packing=packing).run_round(rows)
    predicted_db = 10 * np.log10(symbol_runner.aggregate.predicted_error / np.mean(rows.mean(axis=0) ** 2))
    assert measured_db == pytest.approx(predicted_db, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("transmitter_count", "slot_count"), [(4, 5), (1, 20)])
def test_devices_that_share_a_transmitter_use_separate_slots(transmitter_count, slot_count):
    with open_link(
        load_waveform_bench(devices=20, transmitters=transmitter_count, clock="stock", mirrors=TWO_STATES)
    ) as link:
        runner = SumRunner(link)
        assert runner.run_round(generate_rows(20, 4000)) < -27
    assert runner.aggregate.cost.payload_uses == 4000 * slot_count * len(runner.aggregate.metrics["states"])
    assert len(runner.aggregate.metrics["snr_db"]) == 20


@pytest.mark.slow
def test_summation_needs_under_a_third_of_the_air_time_of_tdma():
    rows, air_time_s = generate_rows(8, LENGTH), {}
    with open_link(load_waveform_bench(devices=8, mirrors=TWO_STATES)) as link:
        for kind in ("mirror", "tdma"):
            runner = SumRunner(link, kind=kind, packing="iq")
            link.acquire_lock()
            started_s = link.rig.air.time_s
            assert runner.aggregate_rows(rows) < -30
            air_time_s[kind] = runner.aggregate.cost.air_time_s
            assert 0 < link.rig.air.time_s - started_s - air_time_s[kind] < 0.1  # Two queue latencies.
    assert air_time_s["mirror"] < air_time_s["tdma"] / 3


@pytest.mark.parametrize(("clock", "packing"), [("shared", "iq"), ("tcxo", "real")])
def test_auto_packing_selects_iq_only_with_stable_carriers(clock, packing):
    with open_link(load_waveform_bench(clock=clock, mirrors=TWO_STATES)) as link:
        runner = SumRunner(link, packing="auto")
        assert runner.run_round(generate_rows(4, SHORT_LENGTH)) < -30
    assert runner.aggregate.metrics["packing"] == packing


def test_target_snr_reduces_the_drive():
    with open_link(load_waveform_bench(target_snr_db=13, mirrors={"count": 3})) as link:
        sounding = link.sound(np.arange(8), 1)
        runner = SumRunner(link)
        measured_db = runner.run_round(generate_rows(4, SHORT_LENGTH))
    assert 10 * np.log10(np.mean(np.abs(sounding.gains) ** 2) / sounding.noise_power) == pytest.approx(13, abs=0.6)
    assert measured_db == pytest.approx(10 * np.log10(4 * runner.aggregate.predicted_error), abs=0.6)
    assert runner.aggregate.metrics["drive_db"] == pytest.approx(-22, abs=2)


def test_equal_rows_from_sixteen_transmitters_do_not_clip_the_receiver():
    rows = np.repeat(generate_rows(1, SHORT_LENGTH), 16, axis=0)
    with open_link(load_waveform_bench(devices=16, mirrors={"count": 0}, rician_factor=100)) as link:
        runner = SumRunner(link)
        assert runner.run_round(rows) < -35
    assert runner.aggregate.metrics["drive_db"] < -3


class UntunableTransmitter:
    def __init__(self, transmitter):
        self.name, self.write, self.underflowed = transmitter.name, transmitter.write, transmitter.underflowed

    def tune(self, offset_hz):
        return 0.0


@pytest.mark.slow
@pytest.mark.parametrize(("carrier_hz", "tunable"), [(915e6, False), (2.4e9, True), (5.8e9, True)])
def test_carriers_are_acquired_at_50_ppm_offset(monkeypatch, carrier_hz, tunable):
    settings = load_waveform_bench(devices=2, carrier_hz=carrier_hz, mirrors={"count": 0}, rician_factor=10)
    offsets_hz = [50e-6 * carrier_hz, -50e-6 * carrier_hz]
    with settings.open(0) as rig:
        for radio, offset_hz in enumerate(offsets_hz):
            for _ in range(4):
                rig.air.plant({"kind": "carrier_jump", "radio": radio, "offset_hz": offset_hz / 4})
        radios = (
            rig.transmitters if tunable else [UntunableTransmitter(transmitter) for transmitter in rig.transmitters]
        )
        with RadioLink(replace(rig, transmitters=radios), settings) as link:
            runner = SumRunner(link, packing="iq")
            assert runner.run_round(generate_rows(2, SHORT_LENGTH)) < -30
    np.testing.assert_allclose(runner.aggregate.metrics["carrier_offset_hz"], offsets_hz, rtol=1e-4)


def test_frequency_selective_channel_is_equalized_in_each_state():
    with open_link(load_waveform_bench(impairments={"delay_spread_s": 3e-7}, mirrors={"count": 3})) as link:
        assert SumRunner(link, packing="iq").run_round(generate_rows(4, SHORT_LENGTH)) < -30


@pytest.mark.slow
def test_reference_gains_are_maintained_under_channel_drift():
    """The path angles drift by 9 degrees over this run, which without tracking would give -16 dB in I/Q."""
    with open_link(load_waveform_bench(impairments={"path_wander_deg": 5}, mirrors=TWO_STATES, training_s=0.1)) as link:
        sounding = link.sound(np.arange(2), 1)
        precoders = np.abs(sounding.gains).min() / sounding.gains / 2**0.5
        rows = generate_rows(4, 2 * LENGTH // 5)
        burst = Burst("iq", Dense(rows, np.arange(4)), sounding.states, precoders, np.ones(2, dtype=complex))
        for index in range(1, 15):
            link.begin_round(index)
            values = link.send(burst).values
    assert compute_nmse_db(values, rows.sum(axis=0) * np.abs(sounding.gains).min() * 2**0.5) < -24


def test_digital_symbols_are_received_in_order_with_the_reported_gains():
    symbols = np.ones((2, 5000), dtype=complex) * [[1], [1j]]  # Unscrambled, these would clip.
    symbols[1, ::3] *= -1
    with open_link(load_waveform_bench(clock="tcxo", mirrors=TWO_STATES)) as link:
        precoders = np.array([[1, 0], [0.5j, 0.7]])
        reception = link.send(Burst("digital", Dense(symbols, np.array([3, 1])), np.array([1, 0]), precoders))
    gains = reception.gains[np.arange(5000) * len(reception.gains) // 5000]
    expected = np.einsum("ikp,kp,ki->pi", gains, precoders, symbols)
    assert compute_nmse_db(reception.values, expected) < -25
    assert np.mean(np.abs(reception.values - expected) ** 2) == pytest.approx(reception.noise_power.mean(), rel=0.25)


@pytest.mark.slow
def test_soundings_match_true_gains_up_to_one_angle_per_carrier():
    states = np.r_[np.arange(16), np.arange(16)[::-1]]
    with open_link(load_waveform_bench(clock="stock")) as link:
        sounding = link.sound(states, 1)
        true_gains = link.rig.air.true_gains(states)
    for measured, row in zip(sounding.gains, true_gains, strict=True):
        assert compute_nmse_db(measured, row * np.vdot(row, measured) / np.vdot(row, row)) < -20
    magnitudes = np.abs(sounding.gains)
    assert compute_nmse_db(magnitudes, np.abs(true_gains) * magnitudes.mean() / np.abs(true_gains).mean()) < -28
    assert sounding.cost.air_time_s / len(states) < 20 / 520


def test_clock_drift_is_not_mistaken_for_a_mirror_effect():
    with open_link(load_waveform_bench(clock="stock", mirrors={"count": 4, "model": "inert"})) as link:
        gains = link.sound(np.arange(16), 1).gains
    assert compute_nmse_db(gains, np.broadcast_to(gains.mean(axis=1, keepdims=True), gains.shape)) < -20


def test_decoding_samples_with_a_serialized_manifest_reproduces_the_sum():
    recordings = []
    with open_link(load_waveform_bench(devices=5, transmitters=2, mirrors=TWO_STATES)) as link:
        link.on_burst = lambda manifest, samples: recordings.append((json.dumps(manifest.to_json()), samples))
        gains = link.sound(np.arange(2), 1).gains
        payload = Dense(generate_rows(5, 3000), np.arange(5))
        reception = link.send(Burst("iq", payload, np.arange(2), np.abs(gains).min() / gains / 2, np.array([1, 1j])))
    ((text, samples),) = recordings
    assert len(text) < 2000
    np.testing.assert_array_equal(decode(Manifest.from_json(json.loads(text)), samples).values, reception.values)
    for key in json.loads(text).keys() - {"combiner"}:
        with pytest.raises(ValueError, match=f"{key}: must not be null"):
            Manifest.from_json(json.loads(text) | {key: None})


@pytest.mark.slow
@pytest.mark.parametrize(("training_s", "relocks"), [(0.3, 0), (3600, 1)])
def test_link_relocks_only_after_a_long_training_pause(training_s, relocks):
    with open_link(load_waveform_bench(clock="stock", training_s=training_s, mirrors=TWO_STATES)) as link:
        runner, rows = SumRunner(link), generate_rows(4, SHORT_LENGTH)
        assert max(runner.run_round(rows), runner.run_round(rows)) < -23
    assert runner.aggregate.metrics["relocks"] == relocks


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rounds():
    with open_link(load_waveform_bench(devices=2, mirrors=TWO_STATES)) as link:
        runner, rows, allocated_bytes = SumRunner(link), generate_rows(2, 100), []
        tracemalloc.start()
        try:
            for _ in range(30):
                runner.run_round(rows)
                allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    # The buffers fill during the first 10 rounds, and then vary by over 100 kB, so this compares means.
    earlier_bytes, later_bytes = np.mean(allocated_bytes[10:20]), np.mean(allocated_bytes[20:])
    assert later_bytes - earlier_bytes < 100_000  # The 170 frames of 10 rounds take 5 MB.


def test_health_measures_each_radio_and_tolerates_a_dead_one():
    settings = load_waveform_bench(clock="stock", rician_factor=100, mirrors={"count": 0})
    with settings.open(0) as rig, RadioLink(rig, settings) as link:
        rig.air.plant({"kind": "gain_step", "radio": 1, "gain_db": -70})
        health = link.measure_health(0.3)
        offsets = np.array([rig.air.clocks.get_frequency_offset(radio) for radio in range(5)])
        with pytest.raises(BenchError, match="cannot hear transmitter 1 "):
            link.acquire_lock()
    assert [radio.is_detected for radio in health.transmitters] == [True, False, True, True]
    for radio, offset in zip(health.transmitters, offsets[:4] - offsets[4], strict=True):
        if radio.is_detected:
            assert radio.snr_db == pytest.approx(35, abs=2)
            assert radio.carrier_offset_hz == pytest.approx(915e6 * offset, abs=10)
            assert radio.clock_offset_ppm == pytest.approx(1e6 * offset, abs=0.1)
            assert 4 < radio.angle_error_deg < 15
    assert health.latency_s == pytest.approx(8 * 0.004096)


@pytest.mark.parametrize("model", ["independent", "inert"])
def test_mirror_delay_is_measured_from_received_gains(model):
    with open_link(load_waveform_bench(clock="stock", mirrors={"count": 1, "model": model})) as link:
        delay_s = link.measure_mirror_delay_s(0, 1)
    assert delay_s is None if model == "inert" else 0 <= delay_s < 0.005


def test_unknown_mirror_state_is_rejected():
    with open_link(load_waveform_bench()) as link, pytest.raises(InputError, match="no mirror state 16"):
        link.sound(np.array([0, 16]), 1)


@pytest.mark.parametrize(("snr_db", "target_db"), [(5, 10), (62, 3)])
def test_unreachable_target_snr_is_rejected(snr_db, target_db):
    settings = load_waveform_bench(
        snr_db=snr_db, target_snr_db=target_db, devices=2, mirrors={"count": 0}, rician_factor=100
    )
    with open_link(settings) as link, pytest.raises(BenchError, match="but this bench's range is"):
        link.acquire_lock()


def test_oversized_burst_is_rejected_before_transmission():
    rows = np.broadcast_to(np.float32(1), (1000, 250_000))
    burst = Burst("real", Dense(rows, np.arange(1000)), np.array([0]), np.ones((1000, 1), dtype=complex))
    with (
        open_link(load_waveform_bench(devices=1000, transmitters=1)) as link,
        pytest.raises(InputError, match="needs 112,000"),
    ):
        link.send(burst)
