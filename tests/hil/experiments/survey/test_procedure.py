"""`take_survey` on the symbol and waveform benches."""

from pathlib import Path

import numpy as np
import pytest

from hil.channel.independence import analyse
from hil.errors import InputError
from hil.experiments.survey import derive_placement_seed, take_survey
from hil.results.surveys import read_survey
from hil.results.surveys.netcdf import RECORD_COUNT_OFFSET, read_header
from sim_backend.channel import ChannelModel, ChannelSettings

SYMBOL_BENCH = {"backend": "symbol", "devices": 4, "mirrors": {"count": 2}}
WAVEFORM_BENCH = {"backend": "waveform", "devices": 4, "carrier_hz": 915e6, "clock": "stock"}
INERT_MIRROR = {"mirrors": {"count": 1, "model": "inert"}}


@pytest.fixture
def survey_path(tmp_path):
    return tmp_path / "survey.nc"


@pytest.mark.slow
def test_every_visit_is_assigned_to_its_state(survey_path):
    take_survey(
        SYMBOL_BENCH | {"channel_knowledge": "perfect", "mirrors": {"count": 4}},
        survey_path,
        3,
        states=[9, 2, 5],
        seed=4,
    )
    survey = read_survey(survey_path)
    assert survey.states.tolist() == [2, 5, 9]
    for index in range(3):
        true_gains = ChannelModel(
            ChannelSettings(devices=4, mirrors={"count": 4}), derive_placement_seed(4, index)
        ).compute_gains(survey.states)
        assert np.allclose(survey.gains[index, 0], true_gains[:, None])
        assert any(np.allclose(survey.control[index, 0], column[:, None]) for column in true_gains.T)


def test_the_papers_model_is_independent(survey_path):
    take_survey(SYMBOL_BENCH, survey_path)
    analysis = analyse(read_survey(survey_path))
    assert (analysis.verdict, analysis.dead_mirrors, analysis.skipped_checks) == ("independent", [], [])


def test_averaging_divides_the_noise_variance_of_gains_and_control(tmp_path):
    for average in (1, 8):
        take_survey(SYMBOL_BENCH, tmp_path / f"{average}.nc", 32, average=average)
        survey = read_survey(tmp_path / f"{average}.nc")
        variance = 1 / (20 * 4 * 64 * average)  # Unit noise over the power, the pilots' length and the visits.
        assert survey.gains.var(axis=3, ddof=1).mean() == pytest.approx(variance, rel=0.2)
        assert survey.control.var(axis=3, ddof=1).mean() == pytest.approx(variance, rel=0.2)


def test_an_interrupted_survey_resumes_to_the_same_gains(survey_path, tmp_path):
    def interrupt_third_placement(index):
        if index == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interrupt:
        take_survey(SYMBOL_BENCH, survey_path, 5, move=interrupt_third_placement, states=[1, 2], average=2, seed=3)
    assert "holds 2 of 5 placements" in interrupt.value.__notes__[0]
    assert take_survey(SYMBOL_BENCH, survey_path, 5).new_placement_count == 3
    assert take_survey(SYMBOL_BENCH, survey_path, 4).new_placement_count == 0
    take_survey(SYMBOL_BENCH, tmp_path / "uninterrupted.nc", 5, states=[1, 2], average=2, seed=3)
    assert np.array_equal(read_survey(survey_path).gains, read_survey(tmp_path / "uninterrupted.nc").gains)


@pytest.mark.parametrize(
    "change",
    [{"states": [0, 1]}, {"sample": 2}, {"average": 2}, {"seed": 1}, {"overrides": {"bench.mirrors.model": "coupled"}}],
)
def test_a_survey_cannot_resume_with_other_settings(survey_path, change):
    take_survey(SYMBOL_BENCH, survey_path, 1)
    before = survey_path.read_bytes()
    with pytest.raises(InputError, match="was started with"):
        take_survey(SYMBOL_BENCH, survey_path, 2, **change)
    assert survey_path.read_bytes() == before


@pytest.mark.parametrize("stored_count", [0, 2])
def test_a_concurrent_survey_is_rejected_without_corrupting_the_file(survey_path, tmp_path, stored_count):
    def start_concurrent_survey(index):
        for name in (survey_path, tmp_path / "link.nc"):
            with pytest.raises(InputError, match="is being written by another process"):
                take_survey(SYMBOL_BENCH, name, 5)

    (tmp_path / "link.nc").symlink_to(survey_path)
    if stored_count:
        take_survey(SYMBOL_BENCH, survey_path, stored_count)
    take_survey(SYMBOL_BENCH, survey_path, 4, move=start_concurrent_survey)
    take_survey(SYMBOL_BENCH, survey_path, 5)
    take_survey(SYMBOL_BENCH, tmp_path / "alone.nc", 5)
    assert np.array_equal(read_survey(survey_path).gains, read_survey(tmp_path / "alone.nc").gains)


def test_a_format_1_survey_resumes_with_its_original_channel(survey_path):
    """The fixture holds three placements, of which a copy keeps two."""
    fixture = Path(__file__).parents[2] / "results" / "surveys" / "coupled-version-1.nc"
    stored = bytearray(fixture.read_bytes())
    stored[RECORD_COUNT_OFFSET : RECORD_COUNT_OFFSET + 4] = (2).to_bytes(4, "big")
    survey_path.write_bytes(stored)
    assert (
        take_survey(SYMBOL_BENCH | {"mirrors": {"count": 2, "model": "coupled"}}, survey_path, 3).new_placement_count
        == 1
    )
    assert read_survey(survey_path).gains == pytest.approx(read_survey(fixture).gains, abs=1e-6)
    assert read_header(survey_path)[0].format_version == 1


def test_an_unrelated_file_is_never_overwritten(survey_path):
    survey_path.write_text("user data")
    with pytest.raises(InputError, match="left as it is"):
        take_survey(SYMBOL_BENCH, survey_path, 1)
    assert survey_path.read_text() == "user data"


def test_a_sample_of_65536_states_detects_faulty_mirrors(survey_path):
    take_survey(SYMBOL_BENCH | {"mirrors": {"count": 16, "dead": [11], "shorted": [[3, 14]]}}, survey_path, 2)
    analysis = analyse(read_survey(survey_path), up_to=1)
    assert (len(analysis.survey.states), analysis.dead_mirrors, analysis.shorted_mirrors) == (256, [11], [(3, 14)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placements": 0}, "expected 1 or more"),
        ({"placements": 10**7}, "more than the limit"),
        ({"states": [0, 4]}, "no state 4, only 0,1,2,3"),
        ({"states": [0, 0]}, "listed twice"),
        ({"states": [0]}, "two states or more"),
        ({"sample": -1}, "two states or more"),
        ({"states": [0, 1], "sample": 2}, "not both"),
        ({"average": 0}, "expected 1 to 64"),
        ({"carriers_hz": [9e8]}, "no carrier"),
        ({"overrides": {"devices": 2}}, "such as bench.devices"),
        ({"overrides": {"bench.mirrors.count": 0}}, "one state"),
    ],
)
def test_invalid_requests_write_no_file(survey_path, options, message):
    with pytest.raises(InputError, match=message):
        take_survey(SYMBOL_BENCH, survey_path, **options)
    assert not survey_path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("impairments", [{}, {"snr_db": 0}, {"clock": "stock_bad"}], ids=["stock", "0 dB", "stock_bad"])
def test_inert_mirrors_are_not_reported_independent_under_clock_drift(survey_path, impairments):
    take_survey(WAVEFORM_BENCH | INERT_MIRROR | impairments, survey_path, 8, average=1)
    analysis = analyse(read_survey(survey_path))
    assert analysis.overall_verdict.max_correlation > 0.9
    assert analysis.verdict == ("inconclusive" if "clock" in impairments else "correlated")


@pytest.mark.slow
def test_carriers_and_devices_that_share_a_transmitter_add_no_samples(survey_path):
    bench = WAVEFORM_BENCH | {"devices": 4, "transmitters": 2, "clock": "tcxo", "mirrors": {"count": 1}}
    take_survey(bench, survey_path, 1, carriers_hz=[914e6, 916e6], average=1)
    assert take_survey(bench, survey_path, 4).header.carriers_hz == (914e6, 916e6)
    survey = read_survey(survey_path)
    assert survey.gains.shape == (4, 2, 2, 2, 2)
    assert analyse(survey).effective_count.samples < 10


@pytest.mark.slow
def test_256_states_and_4_transmitters_take_under_20_s_of_air_time(survey_path):
    progress = take_survey(WAVEFORM_BENCH | {"mirrors": {"count": 8, "model": "coupled"}}, survey_path, 1)
    assert read_survey(survey_path).gains.shape == (1, 1, 4, 2, 256)
    assert progress.air_time_s <= 20
    assert progress.control_correlation >= 0.98
