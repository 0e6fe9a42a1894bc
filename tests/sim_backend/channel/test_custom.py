"""Channels and backends that the user defines."""

from pathlib import Path

import numpy as np
import pytest

import airsum
from hil.aggregation.wrapped_link import WrappedLink
from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.link import set_configuration, state_of
from sim_backend.channel import CustomChannel
from sim_backend.symbol import SymbolBench, SymbolLink

BENCH = {"backend": "symbol", "devices": 2, "channel_knowledge": "perfect"}


class ArgumentChannel(CustomChannel):
    """Encodes its arguments in the gains."""

    configurations = (1, 2, 3)

    def compute_gains(self, time_s, frequency_hz, positions_m, configuration):
        return configuration * np.linalg.norm(positions_m, axis=1) + 1j * (time_s + frequency_hz / 1e9)


class ConstantChannel(CustomChannel):
    def __init__(self, gains):
        self.gains = gains

    def compute_gains(self, time_s, frequency_hz, positions_m, configuration):
        return self.gains


class UserBench(SymbolBench):
    devices: int = 3


def create_link(channel_model, **settings):
    return SymbolLink(load_bench(BENCH | {"channel_model": channel_model} | settings), 0)


@pytest.mark.parametrize("model", [ArgumentChannel, ArgumentChannel(), f"{__name__}:ArgumentChannel"])
def test_channel_gets_time_frequency_positions_and_configuration(model):
    link = create_link(model, distances_m=[10, 20], carriers_hz=[1e9, 2e9], csi_delay_s=0.25)
    link.advance_time(5)
    gains = link.sound(state_of(np.array([0, 2]), np.array([0, 1])), 1).gains
    assert list(link.info.states) == [0, 1, 2]
    assert gains == pytest.approx(np.array([[10 + 5.75j, 30 + 6.75j], [20 + 5.75j, 60 + 6.75j]]))


def test_channel_is_evaluated_on_each_subcarrier():
    link = create_link(ArgumentChannel, subcarriers=4, bandwidth_hz=4e8, carriers_hz=[1e9])
    gains = link.sound(state_of(0, antennas=np.arange(4)), 1).gains @ link.info.subcarrier_basis
    assert gains[0] == pytest.approx(1 + 1j * np.array([0.8, 0.9, 1.0, 1.1]))


def test_configuration_that_a_scheme_sets_lasts_one_round():
    link = WrappedLink(create_link(ArgumentChannel))
    set_configuration(link, 1, 50)
    assert link.sound(np.arange(3), 1).gains[0].real == pytest.approx([1, 50, 3])
    link.begin_round(1)
    assert link.sound(np.arange(3), 1).gains[0].real == pytest.approx([1, 2, 3])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ConstantChannel([1, 2, 3]), r"shape \(3,\)"),
        (ConstantChannel([1, np.nan]), "not finite"),
        (ConstantChannel, "channel_options"),
        (CustomChannel, "must define compute_gains"),
        ("pathlib:Path", "not a subclass"),
    ],
)
def test_invalid_channel_is_rejected(model, message):
    with pytest.raises(InputError, match=message):
        create_link(model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [UserBench, f"{__name__}:UserBench"])
@pytest.mark.usefixtures("skip_reports")
def test_backend_is_named_or_passed(backend, tmp_path):
    airsum.run(bench={"backend": backend}, model="logistic", rounds=1, out=tmp_path / "run")
    result = airsum.run(bench={"backend": backend}, model="logistic", rounds=2, out=tmp_path / "run", resume=True)
    assert (result.summary["devices"], result.summary["rounds"]) == (3, 2)


@pytest.mark.parametrize("backend", [5, "pathlib:Path", "missing_module:Bench"])
def test_invalid_backend_is_rejected(backend):
    with pytest.raises(InputError, match="settings: backend: "):
        load_bench({"backend": backend})


def test_manual_page_runs_and_its_surface_is_short(run_manual_page):
    run_manual_page("docs/own-channel.md")
    assert len(Path("surface.py").read_text().splitlines()) < 40
