"""The shipped flowgraphs, in GNU Radio itself. The hardware template runs on emulated Plutos.

The USRP template is only compiled and read: UHD would search the network.
"""

import ast
import re
import shlex
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

from hil.bench.opening import open_link
from hil.bench.settings import load_bench, parse_bench
from hil.cli.main import build_app
from hil.errors import BenchError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.replay import replay
from hil.experiments.run import run
from hil.experiments.summation import sum_vectors
from hil.results.runs import read_run
from hil.settings import Source
from sim_backend.testing.flowgraphs import compile_flowgraph, find_free_addresses, run_flowgraph
from sim_backend.testing.radio_contract import RadioContract

pytestmark = pytest.mark.needs("gnuradio")

FLOWGRAPH_DIRECTORY = BUNDLED_CONFIG_DIRECTORY / "gnuradio"
BENCH_FILES = {
    "channel.grc": "gnuradio.yaml",
    "hardware.grc": "gnuradio-hardware.yaml",
    "usrp.grc": "gnuradio-hardware.yaml",
}
VECTORS = np.random.default_rng(0).standard_t(3, (3, 30_000))


def load_blocks(flowgraph):
    return {block["name"]: block["parameters"] for block in yaml.safe_load(flowgraph.read_bytes())["blocks"]}


def compute_nmse_db(estimate, vectors):
    return 10 * np.log10(np.mean((estimate - vectors.sum(axis=0)) ** 2) / np.mean(vectors.sum(axis=0) ** 2))


def wait_until(condition):
    return any(condition() or threading.Event().wait(0.01) for _ in range(6000))


@pytest.fixture(scope="module")
def channel_script(tmp_path_factory):
    return compile_flowgraph(FLOWGRAPH_DIRECTORY / "channel.grc", tmp_path_factory.mktemp("channel"))


@pytest.fixture(scope="module")
def hardware_script(tmp_path_factory):
    return compile_flowgraph(FLOWGRAPH_DIRECTORY / "hardware.grc", tmp_path_factory.mktemp("hardware"))


@pytest.fixture(scope="module")
def channel(channel_script):
    """The bench settings of one flowgraph that serves consecutive runs, as it does for a user."""
    with run_flowgraph(channel_script) as flowgraph:
        yield flowgraph.bench


@pytest.mark.parametrize("flowgraph", sorted(FLOWGRAPH_DIRECTORY.glob("*.grc")), ids=lambda path: path.name)
def test_every_flowgraph_matches_its_bench_file(flowgraph):
    bench, blocks = (
        load_bench(BUNDLED_CONFIG_DIRECTORY / "benches" / BENCH_FILES[flowgraph.name]),
        load_blocks(flowgraph),
    )
    assert bench.simulated == (flowgraph.name == "channel.grc")
    assert float(blocks["samp_rate"]["value"]) == bench.sample_rate_hz
    assert blocks["receiver"]["value"] == bench.receiver.address
    assert [blocks[f"transmitter{index}"]["value"] for index in range(3)] == [
        transmitter.address for transmitter in bench.transmitters
    ]
    # A PlutoSDR block with no address searches the network.
    uris = [blocks[block["uri"]]["value"] for block in blocks.values() if "uri" in block]
    assert bool(uris) == (flowgraph.name == "hardware.grc")
    assert all(uri.startswith("ip:127.0.0.1:") for uri in uris)


def test_usrp_template_requires_explicit_addresses_and_starts_at_zero_gain(tmp_path):
    script = ast.parse(compile_flowgraph(FLOWGRAPH_DIRECTORY / "usrp.grc", tmp_path).read_text())
    functions = {node.name: ast.unparse(node) for node in ast.walk(script) if isinstance(node, ast.FunctionDef)}
    constructor_source = functions["__init__"]
    assert constructor_source.index("snippets_init_before_blocks") < constructor_source.index("uhd.usrp_")
    assert "sys.exit" in functions["snipfcn_require_addresses"]
    assert re.findall(r"usrp_sink\(','.join\(\((\w+),", constructor_source) == ["usrp2", "usrp1", "usrp0"]
    assert re.findall(r"self.radio\d.set_\w*gain\((.*)\)", constructor_source) == ["0, 0"] * 3
    assert "snippets_main_after_start" in functions["main"]
    assert "set_auto_iq_balance(False, 0)" in constructor_source
    assert functions["main"].index("snippets_main_after_init") < functions["main"].index("tb.start")
    assert re.search(r"get_samp_rate.*sys.exit.*ref_locked.*sys.exit", functions["snipfcn_verify_radios"], re.DOTALL)
    assert re.search(r"'--carrier-hz'.*type=eng_float", functions["argument_parser"])
    assert "snippets_main_after_stop" in functions["sig_handler"]

    usrp, pluto = load_blocks(FLOWGRAPH_DIRECTORY / "usrp.grc"), load_blocks(FLOWGRAPH_DIRECTORY / "hardware.grc")
    assert {usrp[block["dev_addr"]]["value"] for block in usrp.values() if "dev_addr" in block} == {""}
    for name in ("dead_man", "from_airsum0", "from_airsum1", "from_airsum2", "to_airsum"):  # These run with Plutos.
        assert usrp[name] == pluto[name]


@pytest.mark.parametrize("packing", ["real", "iq"])
def test_three_transmitters_sum_to_minus_28_db_nmse_and_replay_exactly(channel, packing, tmp_path):
    result = sum_vectors(VECTORS, channel, overrides={"scheme.packing": packing}, record=tmp_path)
    assert compute_nmse_db(result.values, VECTORS) <= -28
    assert (result.level, result.cost.resends) == ("gnuradio", 0)
    assert result.metrics["carrier_offset_hz"] == pytest.approx([9100, -17300, 3700], abs=2)  # As in the flowgraph.
    assert np.array_equal(replay(tmp_path).values, result.values)


def test_sum_tolerates_sample_clock_offsets_independent_of_carrier_offsets(tmp_path):
    flowgraph = yaml.safe_load((FLOWGRAPH_DIRECTORY / "channel.grc").read_bytes())
    paths = [block["parameters"] for block in flowgraph["blocks"] if block["id"] == "channels_channel_model"]
    for path, offset_hz, ppm in zip(paths, (44_000, -45_000, 300), (20, -5, -40), strict=True):
        path |= {"freq_offset": f"{offset_hz} / (samp_rate * oversampling)", "epsilon": f"1 + {ppm}e-6"}
    (tmp_path / "offsets.grc").write_text(yaml.safe_dump(flowgraph))
    with run_flowgraph(compile_flowgraph(tmp_path / "offsets.grc", tmp_path)) as running_flowgraph:
        assert compute_nmse_db(sum_vectors(VECTORS, running_flowgraph.bench).values, VECTORS) <= -28


def test_short_run_matches_the_ideal_scheme_and_resumes(channel, tmp_path):
    overrides = {"rounds": 6, "evaluate_every": 1}
    ideal_run = run(out=tmp_path / "ideal", overrides=overrides | {"scheme.kind": "ideal", "bench.devices": 3})
    run(bench=channel, out=tmp_path / "air", overrides=overrides | {"rounds": 3})
    air_run = run(out=tmp_path / "air", overrides=overrides, resume=True)
    assert air_run.summary["level"] == "gnuradio"
    assert air_run.series("nmse_db").max() <= -28
    assert air_run.series("accuracy") == pytest.approx(ideal_run.series("accuracy"), abs=0.01)
    assert air_run.summary["final_accuracy"] > 0.5


@pytest.mark.usefixtures("skip_reports")
def test_console_example_in_the_manual_reaches_minus_28_db_nmse(tmp_path, monkeypatch):
    page = (Path(__file__).parents[4] / "docs" / "gnuradio.md").read_text()
    block = re.search(r"```console\n(.*?)```", page, re.DOTALL)[1]
    init_command, *commands = (shlex.split(line)[1:] for line in block.splitlines())
    monkeypatch.chdir(tmp_path)
    assert not build_app()(init_command[1:], standalone_mode=False)
    addresses = find_free_addresses(4)  # The shipped ports may be in use.
    for path in map(Path, ("lab/gnuradio/channel.grc", "lab/benches/gnuradio.yaml")):
        path.write_text(re.sub(r"tcp://127.0.0.1:560(\d)", lambda port: addresses[int(port[1])], path.read_text()))
    with ExitStack() as stack:
        for command in commands:
            if command[0] == "airsum":
                assert not build_app()(command[1:], standalone_mode=False)
            elif command[-1] == "&":
                stack.callback(stack.enter_context(subprocess.Popen(command[:-1])).kill)
            else:
                subprocess.run(command, check=True)
    assert read_run("runs/gnuradio").series("nmse_db")[-1] <= -28


def test_killed_flowgraph_raises_bench_error(channel_script):
    with (
        run_flowgraph(channel_script) as flowgraph,
        open_link(parse_bench(flowgraph.bench, Source.from_python())) as link,
    ):
        link.acquire_lock()
        flowgraph.process.kill()
        with pytest.raises(BenchError, match="the flowgraph has stopped"):
            link.measure_health(duration_s=10)


class TestChannel(RadioContract):
    @pytest.fixture
    def radio_bench(self, channel):
        return parse_bench(channel, Source.from_python())


HOST_SCRIPT = """
import sys
from hil.bench.opening import open_link
from hil.bench.settings import load_bench
with open_link(load_bench(sys.argv[1])) as link:
    link.acquire_lock()
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def emulator(airsum_emulate):
    return airsum_emulate(devices=3, clock="shared", snr_db=35, mirrors={"count": 0})


def run_on_plutos(script, emulator):
    uris = {f"uri{index}": pluto.uri for index, pluto in enumerate(emulator.transmitters)}
    return run_flowgraph(script, options=uris | {"receiver-uri": emulator.receiver.uri, "carrier-hz": "915e6"})


def read_tx_gains_db(emulator):
    return {float(pluto.value("out_voltage0_hardwaregain").split()[0]) for pluto in emulator.transmitters}


@pytest.mark.needs("libiio0")
def test_hardware_template_powers_up_sums_and_mutes_when_either_process_dies(hardware_script, emulator, tmp_path):
    import iio

    plutos = [emulator.receiver, *emulator.transmitters]
    for pluto in plutos:  # As `backend: pluto` leaves them.
        context = iio.Context(pluto.uri)
        context.find_device("ad9361-phy").find_channel("altvoltage1", True).attrs["powerdown"].value = "1"

    with run_on_plutos(hardware_script, emulator) as flowgraph:
        bench = flowgraph.bench | {"pacing": "radios", "latency_s": 0.05}
        assert compute_nmse_db(sum_vectors(VECTORS, bench).values, VECTORS) <= -28
        assert wait_until(lambda: read_tx_gains_db(emulator) == {-89.75})
        assert emulator.receiver.value("in_voltage_rf_bandwidth") == "1000000"
        assert [pluto.bursts_hz for pluto in plutos] == [[], *[[pytest.approx(915e6, abs=3)]] * 3]
        assert float(plutos[1].value("out_altvoltage0_RX_LO_frequency")) == pytest.approx(1.25 * 915e6, abs=5)

        (tmp_path / "bench.yaml").write_text(yaml.safe_dump(bench))
        command = [sys.executable, "-c", HOST_SCRIPT, tmp_path / "bench.yaml"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
            assert host.stdout.readline() == b"locked\n"
            assert wait_until(lambda: read_tx_gains_db(emulator) == {-30})
            host.kill()
        assert wait_until(lambda: read_tx_gains_db(emulator) == {-89.75})
        flowgraph.process.kill()
        assert wait_until(lambda: not any(pluto.on_air for pluto in plutos))
        assert wait_until(lambda: {pluto.value("calib_mode") for pluto in plutos} == {"auto"})


@pytest.mark.needs("libiio0")
def test_unplugging_one_pluto_aborts_the_template_and_powers_the_others_down(hardware_script, emulator):
    with run_on_plutos(hardware_script, emulator) as flowgraph:
        with open_link(
            parse_bench(flowgraph.bench | {"pacing": "radios", "latency_s": 0.05}, Source.from_python())
        ) as link:
            link.acquire_lock()
            emulator.unplug(1)
            assert flowgraph.process.wait(60) != 0
        assert wait_until(lambda: not any(pluto.on_air for pluto in (emulator.receiver, *emulator.transmitters)))
