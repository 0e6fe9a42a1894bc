"""A survey through pyadi-iio, libiio, pyserial and the firmware."""

import numpy as np
import pytest

from hil.channel.independence import analyse
from hil.experiments.survey import take_survey
from hil.results.surveys import read_survey
from sim_backend.emulator.emulator import Emulator


@pytest.mark.needs("libiio0", "gcc", "libsimavr-dev")
def test_an_injected_dead_mirror_is_detected_and_the_correlations_are_accurate(tmp_path):
    mirrors, true_gains = {"count": 3, "model": "coupled", "dead": [1]}, []
    with Emulator({"devices": 3, "carrier_hz": 915e6, "clock": "tcxo", "mirrors": mirrors}, lock_step=True) as emulator:
        take_survey(
            emulator.write(tmp_path / "pluto.yaml"),
            tmp_path / "emulated.nc",
            3,
            average=1,
            move=emulator.move_antennas,
            on_placement=lambda _: true_gains.append(emulator.true_gains(range(8))),
        )
    rows = (true_gains / np.sqrt(np.mean(np.abs(true_gains) ** 2, axis=(0, 2), keepdims=True))).reshape(-1, 8)
    columns = rows / np.linalg.norm(rows, axis=0)
    analysis = analyse(read_survey(tmp_path / "emulated.nc"))
    assert analysis.survey.level == "emulated"
    assert (analysis.dead_mirrors, analysis.shorted_mirrors) == ([1], [])
    assert np.abs(analysis.correlations - np.abs(columns.T @ columns.conj())).max() < 0.05
