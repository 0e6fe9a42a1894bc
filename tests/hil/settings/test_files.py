import tracemalloc

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY, load_setup
from hil.experiments.survey.benches import load_benches
from hil.experiments.sweep.plan import load_plan
from hil.settings import merge_overrides, read_yaml
from hil.settings.files import parse_assignments

REFERENCE_YAML = "# Größe\nseed: 10\nscheme:\n  states: [5, 9]\ntraining: {learning_rate: 0.01}\n"


@pytest.fixture
def load(tmp_path):
    def load_content(content, *, as_bench=False, **overrides):
        path = tmp_path / "custom.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_setup(None if as_bench else path, path if as_bench else None, overrides)

    return load_content


@pytest.mark.parametrize(
    "file_content",
    [
        REFERENCE_YAML.replace("\n", "\r\n"),
        REFERENCE_YAML.encode("utf-8-sig"),
        REFERENCE_YAML.encode("utf-16"),
        "---\n" + REFERENCE_YAML.rstrip(),
        REFERENCE_YAML.replace("0.01", "1e-2"),
        REFERENCE_YAML.replace("0.01", "'0.01'"),
        REFERENCE_YAML.replace("10", "010"),
        REFERENCE_YAML.replace("[5, 9]", "[0b101, 0x9]"),
        REFERENCE_YAML + "data:\n  # name: mnist\n",
    ],
)
def test_encoding_and_number_format_variants_give_the_same_settings(load, file_content):
    assert load(file_content).experiment == load(REFERENCE_YAML).experiment


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("round: 3", "round: unknown key; did you mean rounds?"),
        ("training: {lerning_rate: 1}", "training.lerning_rate: unknown key; did you mean learning_rate?"),
        ("learning_rate: 1", "learning_rate: unknown key; did you mean training.learning_rate?"),
        ("epsilon: 1", "epsilon: unknown key; did you mean privacy.epsilon?"),
        ("clip_norm: 1", "did you mean training.clip_norm or privacy.clip_norm?"),
        ("backend: symbol", "backend: unknown key; it belongs in the bench file (--bench)"),
        ("bench: cell.yaml", "pass it with --bench"),
        ("grid: {rounds: [1]}", "use `airsum sweep`"),
        ("model: models.text.Reader", "as module:object, with a colon and without .py"),
        ("model: reader.py", "as module:object, with a colon and without .py"),
        ("scheme: schemes.Inversion", "as module:object, with a colon and without .py"),
        ("scheme: {phase: 1}", "scheme.phase: unknown key; did you mean phases?"),
        ("scheme: {kind: miror}", "scheme.kind: unknown scheme miror; did you mean mirror?"),
        ("scheme: {kind: 'os:getcwd'}", "scheme.kind: os:getcwd is not a subclass"),
        ("scheme: {states: [-1]}", "scheme.states.0: input should be greater than or equal to 0"),
        ("rounds: 0", "rounds: input should be greater than or equal to 1; found 0"),
        ("rounds: 10.000", "rounds: 10.000 could mean 10 or 10000"),
        ("training: {batch_size: 1.500}", "training.batch_size: 1.500 could mean 1.5 or 1500"),
        ("scheme: {states: [0101, 0011]}", "0101 could be binary or decimal; write 0b101"),
        ("rounds: all", "found 'all'"),
        ("rounds: yes", "rounds: expected a number"),
        ("training: {learning_rate: .inf}", "training.learning_rate: input should be a finite number"),
        ("training:\n  learning_rate: 0,01", "found '0,01'"),
        ("data: {name: minst}", "data.name: unknown name minst; did you mean mnist?"),
        ("training: 3", "training: expected `key: value` pairs"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("training: {<<: {momentum: 0.1, momentum: 0.2}}", "momentum is given twice"),
        ("scheme:\n  states: [1, 2\n  phases: 2", "sequence from line 2"),
        ("seed: 1\n---\nseed: 2", "expected a single document"),
        ("scheme:\n  - kind: ideal", "scheme: expected `key: value` pairs"),
        ("scheme:\n\tkind: ideal", "indent with spaces"),
        ("seed:\xa01\nrounds: 2", "no-break spaces"),
        ("seed:1", "a space after each colon"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        (REFERENCE_YAML.encode("cp1252"), "save the file as UTF-8"),
        pytest.param("#" * 300_000, "larger than the limit", id="large"),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param(f"a: &a {'x' * 1000}\nb: [{'*a, ' * 1000}]", "aliases", id="long-aliases"),
    ],
)
def test_an_invalid_experiment_gives_a_one_line_error_with_its_file_and_key(load, content, message):
    with pytest.raises(InputError) as caught:
        load(content)
    assert "custom.yaml" in str(caught.value)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("devices: 3", "backend: this key is required"),
        ("backend: radios.Bench", "as module:object, with a colon and without .py"),
        ("backend: symbl", "did you mean symbol?"),
        ("backend: symbol", "devices: this key is required"),
        ("{backend: symbol, devices: 1000000}", "devices: input should be less than"),
        ("{backend: symbol, devices: 2, max_power: [1, -1]}", "max_power.1: input should be greater than 0"),
        ("{backend: symbol, devices: 3, distances_m: [100, 1,500]}", "1,500 could be one number or several"),
        ("{backend: symbol, devices: 4, distances_m: [0,5, 2,5]}", "0,5 could be one number or several"),
        ("{backend: symbol, devices: 2, distances_m: [1,000]}", "1,000 could be one number or several"),
        ("{backend: symbol, devices: 2, max_power: yes}", "max_power: expected a number, not yes or no"),
        ("{backend: symbol, devices: 2, max_power: [1, on]}", "max_power: expected a number, not yes or no"),
        ("{backend: symbol, devices: 2, max_power: [1]}", "max_power: 1 budgets for 2 devices"),
        ("{backend: symbol, devices: 2, distances_m: [1]}", "distances_m: 1 distances for 2 devices"),
    ],
)
def test_an_invalid_bench_gives_an_error_with_its_key(load, content, message):
    with pytest.raises(InputError, match=r"custom\.yaml") as caught:
        load(content, as_bench=True)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("[100,1,500]", (100, 1, 500)), ("[100,200,\n  300]", (100, 200, 300)), ("[1.500, 2, 010]", (1.5, 2, 10))],
)
def test_unambiguous_lists_are_parsed(load, text, expected):
    assert load(f"backend: symbol\ndevices: 3\ndistances_m: {text}", as_bench=True).bench.distances_m == expected


def test_the_keywords_none_all_and_off_are_accepted():
    overrides = dict.fromkeys(("time_units", "data.labels_per_device", "bench.faults", "bench.target_snr_db"), "none")
    overrides |= dict.fromkeys(("data.test_samples", "training.devices_per_round"), "all")
    bench = {"backend": "waveform", "devices": 2, "carrier_hz": 915e6}
    assert load_setup({}, bench, overrides).dump_settings() == load_setup({}, bench).dump_settings()
    assert load_bench(bench, {"impairments": "off"}) == load_bench(bench, parse_assignments(["impairments=off"]))
    assert load_bench(bench | {"impairments": {"image_dbc": "off"}}).impairments.image_dbc is None
    assert load_setup({"scheme": {"kind": "noma", "coding": "none"}}).experiment.scheme["coding"] == "none"


def test_sweeps_runs_and_surveys_apply_overrides_identically():
    bench = {"backend": "symbol", "devices": 2, "mirrors": {"count": 2, "model": "inert"}}
    overrides = {"bench.mirrors.dead": [2], "bench": {"mirrors": {"count": 3}}}
    [sweep_setup] = load_plan({"bench": bench}, overrides).setups
    benches = [sweep_setup.bench, load_setup({}, bench, overrides).bench, *load_benches(bench, overrides, None, None)]
    assert [(loaded.mirrors.count, loaded.mirrors.model, loaded.mirrors.dead) for loaded in benches] == [
        (3, "inert", (2,))
    ] * 3


def test_recursive_aliases_are_rejected_with_bounded_memory(load):
    tracemalloc.start()
    with pytest.raises(InputError, match="aliases"):
        load(f"a: &a [{'*a, ' * 200}]")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6


def test_a_merged_key_may_be_overridden_at_every_level():
    text = "{a: {b: [&first {x: 1, y: 1}, &second {<<: *first, x: 2}]}, c: {<<: *second, y: 3}}"
    assert parse_assignments([f"v={text}"])["v"]["c"] == {"x": 2, "y": 3}


def test_an_override_does_not_modify_other_uses_of_an_alias():
    content = parse_assignments(["radios=[&usual {gain_db: 1}, *usual]"])
    assert merge_overrides(content, {"radios.0.gain_db": 2}) == {"radios": [{"gain_db": 2}, {"gain_db": 1}]}


@pytest.mark.parametrize("name", ["sets", "~old sets"])
def test_relative_paths_resolve_against_the_files_directory(load, tmp_path, name):
    assert load(f"data: {{root: {name}}}").experiment.data.root == tmp_path / name


def test_overriding_the_scheme_kind_preserves_shared_keys(load):
    scheme = load("scheme: {phases: 3, packing: iq}", **{"scheme.kind": "ideal"}).experiment.scheme
    assert scheme == {"kind": "ideal", "packing": "iq"}


def test_overrides_index_into_dicts_and_lists():
    overrides = parse_assignments(["a.b=915e6", "c.1.d=[1, x]", "e.f=a=b"])
    content = {"a": {"k": 1}, "c": [0, {}]}
    assert merge_overrides(content, overrides) == {
        "a": {"k": 1, "b": 915e6},
        "c": [0, {"d": [1, "x"]}],
        "e": {"f": "a=b"},
    }
    assert content == {"a": {"k": 1}, "c": [0, {}]}
    with pytest.raises(InputError, match=r"cannot set c\.2"):
        merge_overrides(content, {"c.2": 1})


@given(st.floats(allow_nan=False) | st.integers())
def test_numbers_round_trip_from_python_and_yaml_notation(number):
    texts = [yaml.safe_dump(number)] + [repr(number)] * ("inf" not in repr(number))
    assert [parse_assignments([f"x={text}"])["x"] for text in texts] == [number] * len(texts)


@pytest.mark.parametrize(
    "path", sorted(BUNDLED_CONFIG_DIRECTORY.glob("experiments/*.yaml")), ids=lambda path: path.name
)
def test_bundled_experiments_load(path):
    assert load_setup(path).experiment.scheme["kind"] == read_yaml(path)["scheme"]["kind"]


@pytest.mark.parametrize("path", sorted(BUNDLED_CONFIG_DIRECTORY.glob("benches/*.yaml")), ids=lambda path: path.name)
def test_bundled_benches_load(path):
    assert load_setup(bench=path).bench.backend == read_yaml(path)["backend"]
