"""Writing, continuing and reading airsum's netCDF survey files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from hil.errors import AirsumError, InputError
from hil.results.surveys import read_survey
from hil.results.surveys.netcdf import Placement, SurveyHeader, SurveyWriter, read_header

HEADER = SurveyHeader(
    (0, 1, 5), (905e6, 925e6), 2, 3, 4, 7, "waveform", {"backend": "waveform"}, {"room": "Büro"}, format_version=1
)
VERSION_1_PATH = Path(__file__).with_name("version-1.nc")


def create_placement(index):
    gains = np.arange(24).reshape(2, 2, 2, 3) + 1j * index
    return Placement(gains, np.full((2, 2, 4), index + 2j), 5, 0.25)


@pytest.fixture
def survey_path(tmp_path):
    writer = SurveyWriter.create(tmp_path / "survey.nc", HEADER, create_placement(0))
    writer.append(create_placement(1))
    return tmp_path / "survey.nc"


def assert_survey_has_placements(survey_path, placement_count):
    survey = read_survey(survey_path)
    assert np.array_equal(survey.gains, [create_placement(index).gains for index in range(placement_count)])
    assert np.array_equal(survey.control, [create_placement(index).control for index in range(placement_count)])
    assert read_header(survey_path) == (HEADER, placement_count)


def test_version_1_is_still_read_and_continued(tmp_path):
    assert_survey_has_placements(VERSION_1_PATH, 2)
    SurveyWriter.reopen(shutil.copyfile(VERSION_1_PATH, tmp_path / "old.nc")).append(create_placement(2))
    assert_survey_has_placements(tmp_path / "old.nc", 3)


def test_xarray_opens_a_survey(survey_path):
    with xr.open_dataset(survey_path) as dataset:
        assert dataset.gain_real.sel(placement=1, carrier=925e6, device=0, state=5).values.tolist() == [14, 17]
        assert dataset.time.dtype.kind == "M"
        assert dataset.control_state.values.tolist() == [5, 5]


@pytest.mark.parametrize("written_bytes", [1, 100, 348])
def test_a_partially_written_placement_leaves_the_earlier_ones_intact(survey_path, written_bytes):
    with survey_path.open("ab") as file:
        file.write(b"\xff" * written_bytes)
    assert_survey_has_placements(survey_path, 2)
    SurveyWriter.reopen(survey_path).append(create_placement(2))
    assert_survey_has_placements(survey_path, 3)


def test_a_concurrent_writer_is_rejected(survey_path):
    first_writer, second_writer = SurveyWriter.reopen(survey_path), SurveyWriter.reopen(survey_path)
    first_writer.append(create_placement(2))
    with pytest.raises(AirsumError, match="another program is writing"):
        second_writer.append(create_placement(9))
    with pytest.raises(AirsumError, match="created by another process"):
        SurveyWriter.create(survey_path, HEADER, create_placement(9))
    assert_survey_has_placements(survey_path, 3)


def test_a_subset_saved_by_xarray_is_a_survey(survey_path, tmp_path):
    xr.load_dataset(survey_path).sel(device=1, state=[1, 5]).transpose().to_netcdf(
        tmp_path / "part.nc", engine="h5netcdf"
    )
    subset = read_survey(tmp_path / "part.nc")
    assert np.array_equal(subset.gains, read_survey(survey_path).gains[:, :, 1:, :, 1:])
    assert subset.states.tolist() == [1, 5]


def test_a_survey_with_added_variables_cannot_be_continued(survey_path, tmp_path):
    xr.load_dataset(survey_path).assign(angle=("placement", [0, 10])).to_netcdf(tmp_path / "own.nc")
    with pytest.raises(InputError, match="cannot be resumed"):
        SurveyWriter.reopen(tmp_path / "own.nc")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda dataset: dataset.assign_attrs(format_version=3), "upgrade airsum"),
        (lambda dataset: dataset.drop_attrs(), "not written by airsum"),
        (lambda dataset: dataset.drop_vars("gain_imag"), "it has no gain_imag"),
        (lambda dataset: dataset.assign_attrs(mirror_count=2), "not masks of 2 mirrors"),
    ],
)
def test_newer_and_invalid_files_are_rejected(survey_path, tmp_path, change, message):
    change(xr.load_dataset(survey_path, decode_times=False)).to_netcdf(tmp_path / "other.nc")
    with pytest.raises(InputError, match=f"other.nc.*{message}"):
        read_survey(tmp_path / "other.nc")


@pytest.mark.parametrize("end_offset", [4, 40, 700, -10])
def test_a_truncated_file_is_rejected(survey_path, end_offset):
    survey_path.write_bytes(survey_path.read_bytes()[:end_offset])
    with pytest.raises(InputError, match="damaged or truncated"):
        read_survey(survey_path)
