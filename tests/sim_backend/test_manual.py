"""The examples in docs/waveform-bench.md."""

import shlex
from pathlib import Path

import pytest

from hil.cli.main import build_app
from hil.results.runs import read_run
from tests.manual import read_code_blocks


@pytest.mark.slow
def test_waveform_bench_examples_run_and_recover_from_the_slip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code_blocks = dict(read_code_blocks("docs/waveform-bench.md"))
    Path("slipping.yaml").write_text(code_blocks["yaml"])
    exec(code_blocks["python"], {})
    assert not build_app()(shlex.split(code_blocks["sh"])[1:], standalone_mode=False)
    fault_free_round, slipped_round = read_run("runs/slipping").rounds
    assert slipped_round["resends"] > fault_free_round["resends"]
    assert slipped_round["nmse_db"] < -20
