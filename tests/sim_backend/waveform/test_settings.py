from importlib.resources import files

import pytest

from hil.bench.settings import load_bench, parse_bench
from hil.errors import InputError
from hil.settings import Source
from sim_backend.waveform.impairments import Impairments

EXAMPLE_PATH = files("hil.configs") / "benches" / "waveform.yaml"


def test_the_example_has_every_impairment_on():
    bench = load_bench(EXAMPLE_PATH)
    assert (bench.transmitter_count, bench.carrier_hz, bench.clock) == (4, 915e6, "measured")
    assert bench.impairments == Impairments()
    assert all(bench.impairments.model_dump().values())


def test_impairments_accept_values_and_switches():
    assert not any(load_bench(EXAMPLE_PATH, {"impairments": False}).impairments.model_dump().values())
    impairments = load_bench(
        EXAMPLE_PATH, {"impairments": {"all": False, "image_dbc": True, "phase_jitter_deg": 2}}
    ).impairments
    assert {key: value for key, value in impairments if value} == {"image_dbc": -45, "phase_jitter_deg": 2}
    assert load_bench(EXAMPLE_PATH, {"impairments.leakage_dbc": False}).impairments == Impairments(leakage_dbc=None)


def test_settings_round_trip_through_json():
    faults = [{"kind": "interferer", "duration_s": None}, {"kind": "shorted_mirrors", "mirrors": [0, 1], "round": 2}]
    bench = load_bench(EXAMPLE_PATH, {"faults": faults, "impairments.image_dbc": False, "transmitters": 2})
    assert parse_bench(bench.model_dump(mode="json"), Source.from_python()) == bench


def test_clock_given_by_coefficients_equals_the_named_clock():
    coefficients = {"h0": 6e-24, "h1": 2e-22, "h2": 6e-21, "drift_per_s": 5e-10, "offset_ppm": 25}
    bench = load_bench(EXAMPLE_PATH, {"clock": coefficients})
    assert parse_bench(bench.model_dump(mode="json"), Source.from_python()) == bench
    with bench.open(0) as custom_rig, load_bench(EXAMPLE_PATH).open(0) as named_rig:
        assert custom_rig.air.clocks.get_frequency_offset(1) == named_rig.air.clocks.get_frequency_offset(1) != 0
        assert custom_rig.details == {"clock": coefficients}


def test_null_faults_are_an_empty_tuple():
    assert load_bench(EXAMPLE_PATH, {"faults": None}).faults == ()


def test_devices_defaults_to_transmitters():
    assert load_bench(EXAMPLE_PATH, {"devices": None, "transmitters": 3}).devices == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"devices": 33}, "at most 32 transmitters, not 33; set transmitters, as in `transmitters: 4`"),
        ({"transmitters": 5}, "transmitters: 5 is more than the 4 devices"),
        ({"transmitters": 2, "distances_m": [1, 1, 1, 1]}, "4 distances for 2 transmitters"),
        ({"clock": "txco"}, "clock: .*did you mean tcxo"),
        ({"clock": None}, "clock: .*choose from shared"),
        ({"clock": {"h3": 1e-20}}, "clock.h3: unknown key"),
        ({"clock": {"h0": -1e-20}}, "clock.h0: .* greater than or equal to 0"),
        ({"impairments.leakage": 0}, "impairments.leakage: unknown key; did you mean leakage_dbc"),
        ({"impairments.image_dbc": 45}, "impairments.image_dbc: .* less than or equal to 0"),
        ({"faults": [{"radio": 1}]}, "faults.0: a fault needs a kind, as in .* choose from slip"),
        ({"faults": {"kind": "unplug", "radio": "rx"}}, "expected a transmitter's number, counted from 0, or receiver"),
        ({"faults": [{"kind": "unplug", "radio": True}]}, "faults.0.radio: expected a number, not yes or no"),
        ({"impairments": "none"}, "impairments: write on or off"),
        ({"faults": [{"kind": "slip", "radio": 4}]}, "faults.0: there is no transmitter 4"),
        ({"faults": [{"kind": "fade", "radio": 0, "antenna": 1}]}, "faults.0: there is no antenna 1"),
        ({"faults": [{"kind": "slip", "radio": 0, "sample": 1}]}, "faults.0.sample: unknown key; did you mean samples"),
        ({"faults": [{"kind": "dead_mirror", "mirror": 4}]}, "there is no mirror 4"),
        ({"faults": [{"kind": "clipping", "every_s": 1}]}, "needs a duration_s shorter than its every_s"),
    ],
)
def test_invalid_settings_are_rejected_with_their_key(overrides, message):
    with pytest.raises(InputError, match=message):
        load_bench(EXAMPLE_PATH, overrides)
