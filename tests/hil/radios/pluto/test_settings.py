from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hil.bench.pluto import PlutoBench
from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.radios.pluto.addresses import normalize_uri
from hil.results.migrations.settings import migrate_bench

EXAMPLE = files("hil.configs") / "benches" / "pluto.yaml"


def test_the_example_loads_with_a_radio_for_each_entry():
    bench = load_bench(EXAMPLE)
    assert [radio.role for radio in bench.radios] == ["receiver", "transmitter 0", "transmitter 1", "transmitter 2"]
    assert (bench.carrier_hz, bench.receiver.gain_db, bench.mirrors.count) == (915e6, 40, 4)


def test_shared_receiver_is_recognized_by_its_normalized_uri():
    bench = load_bench(EXAMPLE, {"transmitters.1.uri": "ip:LOCALHOST"})
    assert [radio.role for radio in bench.radios] == ["transmitter 0", "receiver and transmitter 1", "transmitter 2"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"carrier_hz": None}, "carrier_hz"),
        ({"transmitters": [{"gain_db": 3}]}, "transmitters.0.uri: this key is required"),
        ({"receiver.uri": ""}, "does not name one radio"),
        ({"receiver.uri": "ip:"}, "does not name one radio"),
        ({"receiver.uri": "usb:"}, "does not name one radio"),
        ({"receiver.uri": "ip:127.0.0.1:70000"}, "does not name one radio"),
        ({"receiver.uri": "192.0.2.1"}, "write ip:192.0.2.1"),
        ({"receiver.uri": "usb:1.2"}, "needs its interface: write usb:1.2.5"),
        ({"receiver.serial": 1044}, "put it in quotes"),
        ({"devices": 2}, "fewer than the 3 transmitters"),
        ({"transmitters": []}, "transmitters"),
        ({"transmitters.2.uri": "ip:localhost:30432"}, "transmitters.2.uri: .* is transmitter 0 too"),
        ({"sample_rate_hz": 500e3}, "from 521,000 to 3,000,000"),
        ({"sample_rate_hz": 4e6}, "from 521,000 to 3,000,000"),
        ({"sample_rate_hz": 3e6, "receiver.uri": "ip:127.0.0.1:30432"}, "both sends and receives.* 2,000,000"),
        ({"sample_rate_hz": 3e6, "latency_s": 0.006}, "latency_s: must be at least 0.0164"),
    ],
)
def test_invalid_bench_is_rejected_on_loading(overrides, message):
    with pytest.raises(InputError, match=message):
        load_bench(EXAMPLE, overrides)


def test_a_run_that_began_in_format_1_keeps_its_receive_gain_and_its_rate():
    radios = {"receiver": {"uri": "ip:127.0.0.1:1"}, "transmitters": [{"uri": "ip:127.0.0.1:2"}], "carrier_hz": 915e6}
    old = PlutoBench(**migrate_bench(radios | {"backend": "pluto", "sample_rate_hz": 4e6}, 1))
    assert (PlutoBench(**radios).receiver.gain_db, old.receiver.gain_db, old.sample_rate_hz) == (40, 30, 4e6)
    radios["receiver"]["gain_db"] = 12
    assert PlutoBench(**migrate_bench(radios | {"backend": "pluto"}, 1)).receiver.gain_db == 12


@given(st.from_regex(r"(ip:|usb:)?[a-c0-9.:\[\] ]{0,12}", fullmatch=True))
def test_uri_normalization_is_idempotent_and_requires_a_host_or_usb_port(uri):
    try:
        address = normalize_uri(uri)
    except ValueError:
        return
    assert normalize_uri(address) == address
    assert uri.partition(":")[2][0] not in ": "
