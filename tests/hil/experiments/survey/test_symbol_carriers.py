"""Surveys of a symbol bench that lists several carriers."""

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.survey import take_survey
from hil.experiments.survey.procedure import derive_placement_seed
from hil.link import state_of
from hil.results.surveys import read_survey
from sim_backend.symbol import SymbolLink

BENCH = {"backend": "symbol", "devices": 2, "mirrors": {"count": 2}, "channel_knowledge": "perfect"}
BENCH |= {"carriers_hz": [905e6, 925e6]}


def test_every_listed_carrier_is_measured_also_after_resuming(tmp_path):
    for placement_count in (1, 2):
        take_survey(BENCH, tmp_path / "room.nc", placement_count)
    survey = read_survey(tmp_path / "room.nc")
    assert survey.carriers_hz == (905e6, 925e6)
    link = SymbolLink(load_bench(BENCH), derive_placement_seed(0, 1))
    for carrier_index in range(2):
        expected = link.channel_model.compute_gains(state_of(np.arange(4), carrier_index), 1)
        np.testing.assert_allclose(survey.gains[1, carrier_index, :, 0], expected, rtol=1e-5)


def test_a_survey_that_began_with_only_the_first_carrier_is_resumed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hil.experiments.survey.plan.get_carriers_hz", lambda _: ())
        take_survey(BENCH, tmp_path / "room.nc", 1)
    take_survey(BENCH, tmp_path / "room.nc", 2)
    assert read_survey(tmp_path / "room.nc").gains.shape[:2] == (2, 1)


def test_other_carriers_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"change bench\.carriers_hz"):
        take_survey(BENCH, tmp_path / "room.nc", 1, carriers_hz=[905e6])
