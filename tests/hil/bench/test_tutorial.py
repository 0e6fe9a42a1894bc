"""The commands of docs/tutorials/first-bench.md, with the addresses of emulated Plutos in its bench files."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

from hil.results.runs import read_run
from tests.hil.bench.doctor.support import invoke_cli, short_measurements  # noqa: F401
from tests.hil.bench.emulated_benches import get_on_air_flags

pytestmark = pytest.mark.needs("libiio0")

PAGE_TEXT = (Path(__file__).parents[3] / "docs" / "tutorials" / "first-bench.md").read_text()


def extract_code_blocks(heading):
    """Return the (language, text) pairs of the section `heading`."""
    section = PAGE_TEXT.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert blocks, f"the section {heading!r} has no code block"
    return blocks


@pytest.mark.parametrize(("heading", "name", "pluto_count"), [("One Pluto", "one", 1), ("Two Plutos", "two", 2)])
@pytest.mark.usefixtures("skip_reports")
def test_commands_run_on_emulated_plutos(tmp_path, monkeypatch, heading, name, pluto_count):
    from sim_backend.emulator.emulator import Emulator

    monkeypatch.chdir(tmp_path)
    exec(dict(extract_code_blocks("One Pluto"))["python"], {})
    radios = yaml.safe_load(dict(extract_code_blocks("Without radios"))["yaml"])
    gains = [(15, 0), (-10, 0)][:pluto_count]  # The receiver's own transmitter is much nearer than the other.
    radios |= {"devices": pluto_count, "carrier_hz": float(radios["carrier_hz"]), "gains": {0: gains}}
    with Emulator(radios, lock_step=True, shared_receiver=True) as emulator:
        uris = dict(
            zip(["ip:192.168.2.1", "ip:192.168.3.1"], (pluto.uri for pluto in emulator.transmitters), strict=False)
        )
        for language, block in extract_code_blocks(heading):
            if language == "yaml":
                Path(f"{name}.yaml").write_text(re.sub(r"ip:[\d.]+", lambda match: uris[match[0]], block))
            elif language == "console":
                for command in block.splitlines():
                    assert "dead antenna" not in invoke_cli(*shlex.split(command)[2:])
        assert not any(get_on_air_flags(emulator))
    true_sum = np.load("rows.npy").sum(axis=0)
    assert np.var(np.load(f"{name}-sum.npy") - true_sum) < 10 ** (-25 / 10) * np.var(true_sum)
    if pluto_count == 2:
        assert read_run("runs/two").series("nmse_db")[-1] < -20
