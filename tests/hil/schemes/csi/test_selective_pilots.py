"""Which devices send pilots when only some of a bench's devices have an update."""

from copy import deepcopy

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.link import LinkDownError
from hil.schemes.registry import make_scheme
from sim_backend.symbol import SymbolLink
from tests.hil.schemes.symbol_rounds import ROWS, run_rounds

SHORT_ROWS = ROWS[:, :2000]
SCHEMES = [
    {},
    {"objective": "mse"},
    {"pilot_repeats": 4},
    {"kind": "truncated_inversion"},
    {"kind": "zero_forcing"},
    {"kind": "tdma"},
    {"kind": "majority_vote"},
    {"kind": "noma", "coding": "shannon"},
    {"kind": "orthogonal", "coding": "shannon"},
]


class SoundingRecorder(SymbolLink):
    """Overrides `sound` with the documented signature, and logs the devices that each sounding measured."""

    def __init__(self, device_count, **overrides):
        super().__init__(
            load_bench({"backend": "symbol", "devices": device_count, "mirrors": {"count": 3}} | overrides), 0
        )
        self.sounded_devices = []

    def sound(self, states, repeats):
        sounding = super().sound(states, repeats)
        self.sounded_devices.append(np.flatnonzero(sounding.gains.any(axis=1)).tolist())
        return sounding


class MinimalLink:
    """A user's wrapper, with only the methods that every link must have."""

    def __init__(self, link):
        self.info, self.begin_round, self.sound, self.send = link.info, link.begin_round, link.sound, link.send


def create_sampler(device_count, sender_count):
    return lambda round_index: np.random.default_rng(round_index).choice(device_count, sender_count, replace=False)


@pytest.mark.parametrize("fading", ["static", "per_round"])
@pytest.mark.parametrize("scheme_settings", SCHEMES, ids=str)
def test_only_the_senders_send_pilots(scheme_settings, fading):
    link, scheme, sample_senders = (
        SoundingRecorder(200, fading=fading, antennas=2),
        make_scheme(scheme_settings),
        create_sampler(200, 5),
    )
    for round_index in range(1, 4):
        link.sounded_devices.clear()
        (aggregate,) = run_rounds(link, scheme, [round_index], SHORT_ROWS, senders=sample_senders)
        assert set(map(tuple, link.sounded_devices)) == {tuple(sorted(sample_senders(round_index)))}
        assert aggregate.participants >= 4


def test_a_sounding_is_charged_only_for_the_selected_devices():
    link, states = SoundingRecorder(100), np.arange(2)
    with link.select_pilots(np.array([3, 50, 70])):
        assert link.sound(states, 16).cost == SoundingRecorder(3).sound(states, 16).cost
    assert link.sound(states, 16).gains.all()


def test_a_link_without_selective_pilots_supports_changing_senders():
    aggregates = run_rounds(
        MinimalLink(SoundingRecorder(50)), {}, range(1, 4), SHORT_ROWS, senders=create_sampler(50, 5)
    )
    assert [aggregate.participants for aggregate in aggregates] == [5, 5, 5]


def test_a_failed_sounding_of_new_senders_skips_only_its_round(monkeypatch):
    link, scheme = SoundingRecorder(50), make_scheme({})

    def fail_sounding(states, repeats):
        raise LinkDownError("no lock")

    run_rounds(link, scheme, [1], SHORT_ROWS, senders=create_sampler(50, 5))
    with monkeypatch.context() as patch:
        patch.setattr(link, "sound", fail_sounding)
        assert run_rounds(link, scheme, [2], SHORT_ROWS, senders=create_sampler(50, 3))[0].skipped
    assert run_rounds(link, scheme, [3], SHORT_ROWS, senders=create_sampler(50, 4))[0].participants == 4


def test_a_device_that_never_has_an_update_never_sends_pilots():
    link = SoundingRecorder(6)
    run_rounds(link, {}, range(1, 20), SHORT_ROWS, senders=create_sampler(5, 3))
    assert set().union(*link.sounded_devices) == set(range(5))


def test_recurring_senders_on_a_static_channel_need_few_soundings():
    link, scheme, sample_senders = SoundingRecorder(6), make_scheme({}), create_sampler(6, 3)
    run_rounds(link, scheme, range(1, 21), SHORT_ROWS, senders=sample_senders)
    link.sounded_devices.clear()
    run_rounds(link, scheme, range(21, 61), SHORT_ROWS, senders=sample_senders)
    assert len(link.sounded_devices) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("fading", ["static", "slow", "per_round"])
@pytest.mark.parametrize("pilot_repeats", ["auto", 4])
def test_a_restored_scheme_continues_exactly_with_changing_senders(pilot_repeats, fading):
    link, sample_senders = SoundingRecorder(8, fading=fading), create_sampler(8, 3)
    scheme, restored_scheme = (make_scheme({"pilot_repeats": pilot_repeats}) for _ in range(2))
    run_rounds(link, scheme, range(1, 4), SHORT_ROWS, senders=sample_senders)
    restored_scheme.restore(deepcopy(scheme.state()))
    expected, actual = (
        run_rounds(link, candidate, range(4, 16), SHORT_ROWS, senders=sample_senders)[-1]
        for candidate in (scheme, restored_scheme)
    )
    np.testing.assert_array_equal(actual.estimate, expected.estimate)
