"""`survey` and `independence`, run through the command-line entry point."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.cli.list_parsers import parse_carriers, parse_states
from hil.cli.main import main
from hil.errors import InputError
from hil.results.runs import read_run
from hil.results.surveys import read_survey
from tests.rayleigh import draw_rayleigh
from tests.survey_formats import write_sweeps

pytestmark = pytest.mark.slow

MANUAL_PAGE = Path(__file__).parents[3] / "docs" / "independence.md"
SURVEY_COMMAND = "survey --bench bench.yaml --out room.nc"


@pytest.fixture
def run_airsum(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("bench.yaml").write_text("backend: symbol\ndevices: 4\nmirrors: {count: 3, model: coupled, dead: [1]}\n")

    def run_command_line(command_line):
        monkeypatch.setattr(sys, "argv", ["airsum", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command_line


def test_survey_then_independence_gives_a_verdict_and_a_report(run_airsum):
    status, stdout, _ = run_airsum(f"{SURVEY_COMMAND} --placements 16")
    assert status == 0
    assert "16 placements of 4 transmitters in 8 states" in stdout
    assert "simulated" in stdout

    status, stdout, _ = run_airsum("independence room.nc --json --states 0,2,0x5")
    summary = json.loads(stdout)
    assert (status, summary["verdict"], summary["states"], summary["dead_mirrors"]) == (0, "correlated", [0, 2, 5], [1])
    assert summary["max_correlation"] > 0.99
    assert 1 < summary["effective_rank"] < 2
    assert not list(Path().glob("*.html"))

    status, stdout, _ = run_airsum("independence room.nc --require")
    page = Path("room.independence.html").read_text()
    assert status == 1
    for text in ("Verdict: correlated", "Mirror 1 is dead", "Simulated on the symbol bench"):
        assert text in stdout
        assert text in page
    assert 'alt="Correlation between states"' in page
    assert "http" not in re.sub(r'src="data:[^"]*"', "", page)


def test_external_csv_is_accepted_and_its_text_is_escaped(run_airsum):
    gains = np.random.default_rng(0).standard_normal((64, 2, 2))
    state_names = ("<script>", "$x\x1b[2J")
    rows = [
        f"{placement},{name},{gains[placement, state, 0]},{gains[placement, state, 1]}\n"
        for placement in range(64)
        for state, name in enumerate(state_names)
    ]
    Path("<b>.csv").write_text("placement,state,real,imag\n" + "".join(rows))
    status, stdout, _ = run_airsum("independence <b>.csv --require --report page.html")
    assert status == 0
    assert "need repeats" in stdout
    assert "\x1b" not in stdout
    assert not re.search("<script>|<b>", Path("page.html").read_text())


def test_analyzer_files_yield_options_that_sum_accepts(run_airsum):
    gains = draw_rayleigh(np.random.default_rng(0), 40, 3, 3)[:, [0, 1, 2, 1, 0]]
    write_sweeps(Path("room"), "keysight_db.csv", np.array([3.4e9, 3.5e9, 3.6e9]), gains)
    pattern = "room/rx_{placement}/{state}.csv"
    status, stdout, _ = run_airsum(f"independence '{pattern}' --carrier 3.5e9 --trace S21")
    assert (status, "0=4; 1=3" in " ".join(stdout.split()), "Mirrors" in stdout, "Hamming" in stdout) == (
        0,
        True,
        False,
        False,
    )
    assert "scheme.states=" in Path("room/survey.independence.html").read_text()

    Path("lab.yaml").write_text(
        f"backend: symbol\ndevices: 4\nsurvey: {pattern}\nsurvey_carrier_hz: 3.5e9\nsurvey_trace: S21\n"
    )
    np.save("rows.npy", np.ones((4, 50)))
    assert run_airsum(f"sum rows.npy --bench lab.yaml --out sum.npy {stdout.splitlines()[-1]}")[0] == 0
    summary = json.loads(run_airsum(f"independence '{pattern}' --carrier 3.5e9 --trace S21 --json")[1])
    assert (summary["duplicate_states"], summary["mirror_effects"]) == ([[0, 4], [1, 3]], [])
    assert sorted(min(state, 4 - state) for state in summary["recommended_states"]) == [0, 1, 2]
    assert str(summary["recommended_states"]) in stdout.splitlines()[-1]


def test_instruments_page_examples_run(run_manual_page):
    gains = draw_rayleigh(np.random.default_rng(0), 8, 2, 3)
    write_sweeps(Path("room"), "keysight_db.csv", np.array([3.4e9, 3.5e9, 3.6e9]), gains)
    run_manual_page("docs/instruments.md")
    assert Path("room/survey.independence.html").exists()
    assert load_bench("measured.yaml").survey_placements == 8


@pytest.mark.usefixtures("skip_reports")
def test_scheme_uses_a_subset_of_the_recommended_states(run_airsum):
    run_airsum(f"{SURVEY_COMMAND} --placements 3")
    stdout = run_airsum("independence room.nc")[1]
    assert "provisional: 3 placements" in " ".join(stdout.split())
    assert run_airsum(f"run --bench bench.yaml --out run --set rounds=1 {stdout.splitlines()[-1]}")[0] == 0
    run = read_run("run")
    candidates, used_states = run.summary["experiment"]["scheme"]["states"], run.rounds[0]["states"]
    assert set(used_states) < set(candidates)


def test_independence_accepts_a_single_placement(run_airsum):
    run_airsum(f"{SURVEY_COMMAND} --placements 1")
    status, stdout, _ = run_airsum("independence room.nc")
    assert status == 0
    assert "need two placements" in " ".join(stdout.split())


def test_move_command_runs_before_each_placement_and_its_failure_aborts_the_survey(run_airsum):
    status, _, stderr = run_airsum(f"{SURVEY_COMMAND} --move 'echo {{placement}} >> turns; test {{placement}} -lt 2'")
    assert (status, Path("turns").read_text().split(), read_survey("room.nc").placement_count) == (
        1,
        ["0", "1", "2"],
        2,
    )
    assert "exited with status 1; room.nc holds 2 of 32 placements" in stderr


def test_sigkill_preserves_completed_placements(run_airsum):
    command = [
        Path(sys.executable).with_name("airsum"),
        *SURVEY_COMMAND.split(),
        "--move",
        "[ {placement} != 3 ] || kill -9 $PPID",
    ]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == -9
    assert read_survey("room.nc").placement_count == 3
    assert run_airsum(f"{SURVEY_COMMAND} --placements 4")[1].count("Saved placement") == 1


def test_survey_prompts_for_moves_on_a_physical_bench(run_airsum, monkeypatch):
    side_effects = iter([None, None, EOFError])

    def fake_input(prompt):
        print(prompt)
        if side_effect := next(side_effects):
            raise side_effect

    monkeypatch.setattr("sim_backend.symbol.SymbolBench.self_contained", False)
    monkeypatch.setattr("builtins.input", fake_input)
    status, stdout, stderr = run_airsum(SURVEY_COMMAND)
    assert re.findall("(Saved|Move).* placement (.)", stdout)[:3] == [("Saved", "1"), ("Move", "2"), ("Saved", "2")]
    assert (status, read_survey("room.nc").placement_count) == (1, 3)
    assert "pass --move" in stderr


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("independence missing.nc", "missing.nc: No such file"),
        ("independence bench.yaml", "bench.yaml: found no header"),
        ("independence bench.yaml --report bench.yaml", "--report takes an .html file"),
        (f"{SURVEY_COMMAND} --states 0,x", "cannot parse 'x'"),
        (f"{SURVEY_COMMAND} --states 0101,0011", "0101 could be binary or decimal"),
        ("independence bench.yaml --carrier 3.5GHz", "--carrier: cannot parse '3.5GHz'; expected hertz"),
        (f"{SURVEY_COMMAND} --states all --set bench.mirrors.count=16", "65,536 states are more than the limit"),
        ("survey --bench bench.yaml --out bench.yaml", "also an input"),
    ],
)
def test_invalid_input_prints_one_error_line(run_airsum, command_line, message):
    status, stdout, stderr = run_airsum(command_line)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr


def test_list_parsers_accept_mixed_separators_bases_and_ranges():
    assert parse_states("0, 5 0x1F,0b11,08 - 10,") == [0, 5, 31, 3, 8, 9, 10]
    assert parse_carriers("905e6, 915E6") == [905e6, 915e6]
    for text in ("", "-1", "5-3", "1.5", "0-99999999999"):
        with pytest.raises(InputError, match="cannot parse"):
            parse_states(text)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_independence_page_examples_run(run_airsum):
    blocks = re.findall(r"```(\w+)\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL)
    for name, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL):
        Path(name).write_text(content)
    commands = [line for kind, block in blocks if kind == "sh" for line in block.splitlines()]
    assert len(commands) >= 4
    statuses, stdout, _ = zip(*(run_airsum(line.removeprefix("airsum ")) for line in commands), strict=True)
    assert not any(statuses)
    states_text = ", ".join(map(str, read_run("runs/chosen").summary["experiment"]["scheme"]["states"]))
    assert f"--set 'scheme.states=[{states_text}]'" in stdout[1]
    [example] = [block for kind, block in blocks if kind == "python"]
    exec(example, state_names := {})
    assert state_names["pair"].verdict == "independent"
