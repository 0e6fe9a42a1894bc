"""The page's content, compared with the simulator's ground truth."""

import numpy as np
import pytest

import airsum
from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.survey import take_survey
from hil.link import state_of
from hil.live.gains import GainTable
from hil.live.page import LivePage
from tests.hil.live.monitored_bench import WAVEFORM_BENCH, open_monitored_bench

pytestmark = pytest.mark.slow


@pytest.fixture
def page():
    return LivePage("a page", has_sums=True)


@pytest.mark.parametrize(("clock", "antenna_count", "interval_frames"), [("measured", 1, 23), ("shared", 2, 7)])
def test_retuning_a_healthy_bench_reports_no_fault(page, clock, antenna_count, interval_frames):
    bench = WAVEFORM_BENCH | {"carriers_hz": [915e6, 925e6], "clock": clock, "antennas": antenna_count}
    with open_monitored_bench(page, bench) as monitored:
        updates = monitored.record_updates(interval_frames)
        for _ in range(3):
            monitored.run_round()
    assert {update["moment"]["carrier_hz"] for update in updates if "moment" in update} == {915e6, 925e6}
    assert page.get_content()["faults"] == []


def test_snr_matches_the_displayed_mirror_state(page):
    with open_monitored_bench(page, WAVEFORM_BENCH | {"mirrors": {"count": 3}}) as monitored:
        monitored.run_round()
        updates = monitored.record_updates(3)
        for _ in range(2):
            monitored.run_round()
        true_db = 20 * np.log10(np.abs(monitored.link.rig.air.true_gains(np.arange(8))))
    differences_db = [update["radios"]["snr_db"] - true_db[:, update["mask"]] for update in updates]
    assert len({update["mask"] for update in updates}) > 1
    np.testing.assert_allclose(differences_db, np.median(differences_db), atol=1.5)


def test_symbol_bench_snr_matches_the_displayed_mirror_state(page):
    with open_monitored_bench(page, {"backend": "symbol", "devices": 12, "mirrors": {"count": 3}}) as monitored:
        monitored.run_round()
        content = page.get_content()
        sounding = monitored.link.sound(state_of(np.array([content["mask"]])), 100_000)
    assert sum(content["gains"]["tables"][0]["used"]) > 1
    expected = np.abs(sounding.gains[:, 0]) * np.sqrt(monitored.link.info.max_power / sounding.noise_power)
    np.testing.assert_allclose(10 ** (content["radios"]["snr_db"] / 20), expected, rtol=0.05, atol=0.5)


@pytest.mark.parametrize(
    ("radio", "at_s", "duration_s", "expected_summary"),
    [
        (1, 0.0, 1.7, "cannot hear transmitter 1 (simulated)"),
        (1, 0.071, 1.7, "cannot hear transmitter 1 (simulated)"),
        (1, 0.133, 0.6, "cannot hear transmitter 1 (simulated)"),
        ("receiver", 0.102, 0.8, "cannot hear any transmitter"),
    ],
)
def test_temporary_dead_antenna_lists_only_the_root_cause(page, radio, at_s, duration_s, expected_summary):
    fault = {"kind": "dead_antenna", "radio": radio, "round": 2, "at_s": at_s, "duration_s": duration_s}
    with open_monitored_bench(page, WAVEFORM_BENCH | {"mirrors": {"count": 1}, "faults": [fault]}) as monitored:
        monitored.run_round()
        updates, end_s = monitored.record_updates(11), monitored.link.time_s + at_s + duration_s
        while monitored.link.time_s < end_s:
            monitored.run_round()
        assert monitored.run_round().fault is None
    (entry,) = page.get_content()["faults"]
    assert entry["summary"].endswith(expected_summary)
    remedies = {entry["remedy"] for update in updates for entry in update["faults"]}
    assert entry["remedy"] in remedies
    assert not [remedy for remedy in remedies if "USB" in remedy or "carrier_hz" in remedy]


def test_lost_transmitter_has_its_earlier_gains_cleared(page):
    fault = {"kind": "dead_antenna", "radio": 1, "round": 2}
    with open_monitored_bench(page, WAVEFORM_BENCH | {"mirrors": {"count": 5}, "faults": [fault]}) as monitored:
        monitored.run_round()
        monitored.run_round()
    gains = page.get_content()["gains"]
    assert gains["sounded"] > len(gains["masks"])
    assert np.isfinite(gains["tables"][0]["db"]).sum(axis=1).tolist() == [16, 0, 16]


def test_broadband_bench_shows_one_table_with_the_mean_power_of_its_subcarriers():
    overrides = {"devices": 3, "mirrors": {"count": 1}}
    with open_link(load_bench(BUNDLED_CONFIG_DIRECTORY / "benches" / "broadband.yaml", overrides)) as link:
        info, states = link.info, state_of(np.array([[0], [1]]), antennas=np.arange(link.info.gains_per_state))
        link.begin_round(1)
        sounding = link.sound(states.ravel(), 1)
    table = GainTable(info)
    table.add_sounding(sounding)
    (actual,) = table.build_tables()["tables"]
    powers = np.mean(np.abs(sounding.gains.reshape(3, *states.shape) @ info.subcarrier_basis) ** 2, axis=-1)
    assert states.shape[1] > 1
    assert actual["receiver"] == f"mean of {info.subcarriers} subcarriers"
    np.testing.assert_allclose(actual["db"], 10 * np.log10(powers / powers.mean()), atol=0.501)


def test_port_without_live_is_rejected_before_any_output_is_written(tmp_path):
    bench = {"backend": "symbol", "devices": 2, "mirrors": {"count": 1}}
    with pytest.raises(InputError, match="--port 8123 requires --live"):
        take_survey(bench, tmp_path / "survey.nc", port=8123)
    for output_directory in (None, tmp_path / "run"):
        with pytest.raises(InputError, match="live=True"):
            airsum.run(bench=bench, out=output_directory, port=8123)
    assert not list(tmp_path.iterdir())
