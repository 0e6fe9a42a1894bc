"""Multi-carrier surveys: taking one on a simulated bench, and using one as a channel."""

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.summation import sum_vectors
from hil.experiments.survey import take_survey
from hil.link import state_of
from hil.results.surveys import read_survey
from sim_backend.channel import ChannelModel

CARRIERS_HZ = [900e6, 930e6, 960e6]


@pytest.fixture
def bench(tmp_path):
    """Settings with a survey in which a gain's magnitude identifies its carrier, and its angle its placement."""
    lines = ["placement,carrier_hz,state,real,imag"]
    for placement in range(8):
        for magnitude, carrier_hz in enumerate(CARRIERS_HZ, 1):
            for state in range(2):
                gain = magnitude * np.exp(1j * (0.1 * placement + state))
                lines.append(f"{placement},{carrier_hz},{state},{gain.real},{gain.imag}")
    (tmp_path / "room.csv").write_text("\n".join(lines))
    return {"backend": "symbol", "devices": 3, "survey": tmp_path / "room.csv"}


def test_the_listed_carriers_keep_their_order_their_levels_and_their_placement(bench):
    channel_model = ChannelModel(load_bench(bench | {"carriers_hz": [930e6, 960e6, 900e6]}), 0)
    gains = channel_model.compute_gains(state_of(1, np.arange(3)))
    np.testing.assert_allclose(np.abs(gains[:, 0]), 1)
    np.testing.assert_allclose(gains / gains[:, :1], [[1, 3 / 2, 1 / 2]] * 3)


def test_scheme_selects_the_strongest_surveyed_carrier(bench):
    rows = np.random.default_rng(0).normal(size=(3, 100))
    result = sum_vectors(rows, bench | {"carriers_hz": CARRIERS_HZ}, overrides={"scheme.phases": 1})
    assert result.metrics["carriers_hz"] == [960e6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"carriers_hz": [900e6, 2.4e9]}, "2.4"),
        ({"carriers_hz": [900e6, 901e6]}, "the same frequency"),
        ({"carriers_hz": [900e6], "survey_carrier_hz": 930e6}, "leave it out"),
        ({"antennas": 2}, "one antenna"),
    ],
)
def test_carriers_and_antennas_missing_from_the_survey_are_rejected(bench, settings, message):
    with pytest.raises(InputError, match=message):
        load_bench(bench | settings)


def test_simulated_survey_gains_decorrelate_with_carrier_separation(tmp_path):
    settings = {"backend": "waveform", "devices": 2, "mirrors": {"count": 1}, "clock": "shared"}
    take_survey(settings | {"carriers_hz": [915e6, 915.1e6, 945e6]}, tmp_path / "room.nc", 1, average=1)
    first, near, far = np.abs(read_survey(tmp_path / "room.nc").gains[0]).mean(axis=2)
    assert np.linalg.norm(near - first) < 0.1 * np.linalg.norm(first) < np.linalg.norm(far - first)
