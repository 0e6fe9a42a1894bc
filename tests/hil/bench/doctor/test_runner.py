import json
import re

import pytest

from hil.bench.doctor.runner import diagnose_bench
from hil.bench.settings import parse_bench
from hil.errors import BenchError
from hil.settings import Source
from tests.hil.bench.doctor.support import diagnose_until_check, full_throughput_check, invoke_cli, short_measurements  # noqa: F401
from tests.hil.bench.emulated_benches import create_bench, get_on_air_flags

pytestmark = pytest.mark.slow

MIRRORS = {"count": 2, "model": "coupled"}
WIFI = {"kind": "interferer", "every_s": 0.0103, "power_db": 10}
TONE = {"kind": "interferer", "duration_s": None, "offset_hz": 2e5, "power_db": -20}

needs_emulator = pytest.mark.needs("libiio0", "libsimavr-dev")


def diagnose_simulated_bench(**overrides):
    raw_settings = {"backend": "waveform", "devices": 3, "carrier_hz": 915e6, "clock": "shared", "mirrors": MIRRORS}
    return diagnose_bench(parse_bench(raw_settings | overrides, Source.from_python()))


def collect_problems(diagnosis):
    """Return `status: summary` for each check that did not pass, after asserting that each has a remedy."""
    assert all(result.remedy for result in diagnosis.check_results if result.status != "pass")
    return {
        check_result.check: f"{check_result.status}: {check_result.summary}"
        for check_result in diagnosis.check_results
        if check_result.status != "pass"
    }


@needs_emulator
@pytest.mark.usefixtures("full_throughput_check")
def test_command_runs_all_checks_in_order_on_a_healthy_bench(airsum_emulate, tmp_path):
    emulator = airsum_emulate(clock="shared", mirrors=MIRRORS)
    result = json.loads(invoke_cli("doctor", "--bench", emulator.write(tmp_path / "bench.yaml"), "--json"))
    assert (result["level"], result["capability"]) == ("emulated", "iq")
    assert list(dict.fromkeys(check["check"] for check in result["checks"])) == [
        *("libraries", "radio", "mirror board", "throughput", "noise floor", "level", "clipping"),
        *("interference", "echoes", "movement", "I/Q images"),
        *("carrier offsets", "loop latency", "phase error", "mirror states", "mirror settling", "trial sum"),
    ]
    assert not any(get_on_air_flags(emulator))


@needs_emulator
def test_command_lists_every_disconnected_radio(airsum_emulate, tmp_path):
    emulator = airsum_emulate()
    emulator.unplug(0)
    emulator.unplug("receiver")
    output = invoke_cli("doctor", "--bench", emulator.write(tmp_path / "bench.yaml"), expected_exit_code=1)
    assert re.findall(r"^(\w+) +radio +(\D+\d?) \(", output, re.MULTILINE) == [
        ("fail", "receiver"),
        ("fail", "transmitter 0"),
        ("pass", "transmitter 1"),
    ]
    assert "-> check its cable" in output
    assert "cannot sum" in output


@needs_emulator
@pytest.mark.parametrize(
    ("fault", "check", "pattern"),
    [
        ({"kind": "dead_antenna", "radio": 1}, "level", r"fail: transmitter 1 .*dead antenna"),
        ({"kind": "clipping", "gain_db": 20}, "clipping", "fail: receiver .*clips"),
        ({"kind": "poor_clock", "radio": 1}, "phase error", r"poor clock at transmitter 1 \S+$"),
        ({"kind": "slow_link", "radio": 1}, "throughput", "fail: slow link"),
        ({"kind": "dead_board"}, "mirror board", "fail: "),
    ],
)
def test_injected_fault_is_reported_by_its_check(airsum_emulate, request, fault, check, pattern):
    if check in ("throughput", "phase error"):
        request.getfixturevalue("full_throughput_check")
    mirrors = {"mirrors": MIRRORS} if check == "mirror board" else {}
    emulator = airsum_emulate(devices=3, clock="shared", **mirrors)
    emulator.plant(fault)
    assert re.search(pattern, collect_problems(diagnose_bench(create_bench(emulator)))[check])
    assert not any(get_on_air_flags(emulator))


@needs_emulator
def test_suggested_gains_fix_levels_and_clipping(airsum_emulate):
    emulator = airsum_emulate(clock="shared")
    gains = {"receiver.gain_db": 55, "transmitters.0.gain_db": -35}
    suggested_gains_db = [
        check_result.values["suggested_gain_db"]
        for check_result in diagnose_until_check(create_bench(emulator, gains), "clipping")
        if "suggested_gain_db" in check_result.values
    ]
    gain_keys = ["transmitters.0.gain_db", "transmitters.1.gain_db", "receiver.gain_db"]
    diagnosis = diagnose_bench(create_bench(emulator, dict(zip(gain_keys, suggested_gains_db, strict=True))))
    assert not {"clipping", "level", "trial sum"} & collect_problems(diagnosis).keys()
    assert [
        check_result.values["level_dbfs"] for check_result in diagnosis.check_results if check_result.check == "level"
    ] == pytest.approx([-21, -21], abs=1)


def test_missing_libiio_reports_installation_remedy(monkeypatch):
    def raise_missing_library():
        raise BenchError("the libiio C library is not installed; run apt")

    monkeypatch.setattr("hil.bench.pluto.load_libiio", raise_missing_library)
    radios = {"receiver": {"uri": "ip:127.0.0.1:1"}, "transmitters": [{"uri": "ip:127.0.0.1:1"}]}
    (result,) = diagnose_bench(
        parse_bench({"backend": "pluto", "carrier_hz": 915e6, **radios}, Source.from_python())
    ).check_results
    assert (result.check, result.status, result.remedy) == ("libraries", "fail", "run apt")


@pytest.mark.parametrize(("clock", "capability"), [("shared", "iq"), ("stock", "real")])
@pytest.mark.usefixtures("full_throughput_check")
def test_healthy_bench_passes_every_check(clock, capability):
    diagnosis = diagnose_simulated_bench(clock=clock)
    assert (collect_problems(diagnosis), diagnosis.capability) == ({}, capability)


def test_unstable_clocks_limit_capability_to_majority_vote():
    diagnosis = diagnose_simulated_bench(clock="stock_bad", carrier_hz=2.4e9)
    assert diagnosis.capability == "majority_vote"
    assert "poor clock at every transmitter" in collect_problems(diagnosis)["phase error"]


@pytest.mark.parametrize(
    ("fault", "check", "pattern"),
    [
        ({"kind": "stuck_mirrors"}, "mirror states", "fail: the mirrors change nothing"),
        ({"kind": "dead_mirror", "mirror": 1}, "mirror states", "warn: no change is seen from mirror 1$"),
        ({"kind": "gain_step", "radio": 2, "gain_db": -40}, "level", "fail: transmitter 2 .*dead antenna"),
        ({"kind": "dead_antenna", "radio": "receiver"}, "lock", "fail: the receiver .*cannot hear"),
        ({"kind": "slow_link", "radio": "receiver"}, "throughput", "fail: slow link: the receiver"),
        ({"kind": "slow_link", "radio": 2}, "throughput", r"fail: slow link: transmitter 2 \S+ cannot"),
    ],
)
def test_one_fault_affects_exactly_one_check(request, fault, check, pattern):
    if check == "throughput":
        request.getfixturevalue("full_throughput_check")
    problems = collect_problems(diagnose_simulated_bench(faults=[fault]))
    assert list(problems) == [check]
    assert re.search(pattern, problems[check])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"faults": [WIFI]}, {"interference": r"warn: bursts at -16 dBFS hit 1[01]\.\d% of the symbols"}),
        ({"faults": [WIFI | {"power_db": -5}]}, {"interference": "warn: bursts at -3[12] dBFS"}),
        ({"faults": [TONE]}, {"interference": "warn: a narrow signal at -4[56] dBFS"}),
        ({"impairments": {"image_dbc": -22}}, {}),
        ({"impairments": {"delay_spread_s": 8e-6}}, {"echoes": "warn: long echoes", "trial sum": "fail: .*the echoes"}),
        ({"impairments": {"path_wander_deg": 45}}, {"movement": r"warn: the paths turn by about [1-5]\d degrees"}),
    ],
    ids=["wifi", "weak wifi", "tone", "image", "echoes", "walking"],
)
def test_channel_impairments_are_not_attributed_to_mirrors_or_clocks(overrides, expected):
    problems = collect_problems(diagnose_simulated_bench(**overrides))
    assert problems.keys() - {"trial sum", "level", "phase error"} == expected.keys() - {"trial sum"}
    assert "poor clock" not in problems.get("phase error", "")
    for check, pattern in expected.items():
        assert re.search(pattern, problems[check])


def test_short_mirror_guard_gets_remedy_above_measured_delay():
    (result,) = [
        check_result
        for check_result in diagnose_simulated_bench(mirror_guard_s=1e-4).check_results
        if check_result.check == "mirror settling"
    ]
    assert result.status == "warn"
    assert float(result.remedy.split()[-1]) > result.values["delay_s"]


def test_symbol_bench_runs_only_the_trial_sum():
    diagnosis = diagnose_bench(
        parse_bench({"backend": "symbol", "devices": 4, "noise_power": 1e-4}, Source.from_python())
    )
    assert [(result.check, result.status) for result in diagnosis.check_results] == [("trial sum", "pass")]
