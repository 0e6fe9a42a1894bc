"""The examples in docs/bench.md, with their radio URIs replaced by those of emulated radios."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

from hil.experiments.summation import sum_vectors
from tests.hil.bench.doctor.support import invoke_cli, short_measurements  # noqa: F401
from tests.manual import read_code_blocks

pytestmark = pytest.mark.needs("libiio0")


def extract_code_blocks(language):
    return [text for _, text in read_code_blocks("docs/bench.md", language)]


def write_bench(block, emulator):
    bench, plutos = yaml.safe_load(block), [emulator.receiver, *emulator.transmitters]
    for entry, pluto in zip([bench["receiver"], *bench["transmitters"]], plutos, strict=True):
        entry["uri"] = pluto.uri
    Path("bench.yaml").write_text(yaml.safe_dump(bench))


@pytest.mark.usefixtures("skip_reports")
def test_setup_commands_diagnose_train_and_silence(airsum_emulate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bench(extract_code_blocks("yaml")[0], airsum_emulate(clock="stock"))
    doctor_output, _, silence_output = (
        invoke_cli(*shlex.split(command)[1:]) for command in extract_code_blocks("sh")[0].splitlines()
    )
    assert "This bench can sum on the real axis" in doctor_output
    assert (tmp_path / "runs" / "first" / "model.pt").exists()
    assert silence_output.count("carrier off") == 3


def test_european_bench_sums_in_band_and_releases_radios_to_a_user_script(airsum_emulate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    emulator = airsum_emulate(clock="shared", carrier_hz=2424e6, snr_db=25)
    write_bench(extract_code_blocks("yaml")[1], emulator)
    assert sum_vectors(np.random.default_rng(0).standard_normal((2, 5000)), "bench.yaml").nmse_db < -20
    pluto = emulator.transmitters[0]
    assert pluto.bursts_hz == [pytest.approx(2424e6, abs=3)]
    assert not pluto.on_air
    exec(re.sub(r"ip:[\d.]+", pluto.uri, extract_code_blocks("python")[0]), {})
    assert pluto.on_air
