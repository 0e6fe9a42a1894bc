"""Capture the README's screenshot of the live page: training on simulated radios, one of which underflows.

python -m benchmarks.live_picture
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from tests.browser import open_chromium

BENCH = {
    "backend": "waveform",
    "devices": 4,
    "mirrors": {"count": 4, "model": "coupled"},
    "carrier_hz": 915e6,
    "impairments": {"delay_spread_s": 150e-9},
    "faults": [{"kind": "underflow", "radio": 2, "round": 6, "at_s": 0.01}],
}
SCREENSHOT_PATH = Path(__file__).parents[1] / "docs" / "images" / "live.png"
CAPTURE_DELAY_S = 32

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory, open_chromium(1440, 810) as browser:
        Path(temp_directory, "bench.yaml").write_text(yaml.safe_dump(BENCH))
        command = [Path(sys.executable).with_name("airsum"), "run", "--live", "--bench", "bench.yaml"]
        command += ["--out", "runs/mnist", "--set", "rounds=100000", "--set", "evaluate_every=1"]
        with subprocess.Popen(command, cwd=temp_directory, stdout=subprocess.PIPE, text=True) as process:
            try:
                browser.get(process.stdout.readline().split()[-1])
                process.stdout.readline()
                time.sleep(CAPTURE_DELAY_S)
                browser.save_screenshot(SCREENSHOT_PATH)
            finally:
                process.terminate()
