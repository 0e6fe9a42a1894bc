import os
import re
import subprocess
from pathlib import Path

import pytest

from mirror_controller.firmware import SOURCE_DIRECTORY

LINE_COUNT = int(os.environ.get("AIRSUM_FUZZ_LINES", 200_000))


@pytest.mark.needs("gcc", "libc6-dev")
def test_parser_survives_fuzzing_under_sanitizers(tmp_path):
    # Without -no-pie, the address sanitizer of GCC 12 sometimes crashes on kernels that randomize addresses widely.
    flags = ["-O1", "-g", "-no-pie", "-Wall", "-Wextra", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [Path(__file__).with_name("fuzz.c"), SOURCE_DIRECTORY / "protocol.c"]
    subprocess.run(["cc", *flags, "-I", SOURCE_DIRECTORY, *sources, "-o", tmp_path / "fuzz"], check=True)

    result = subprocess.run(
        [tmp_path / "fuzz", "1", str(LINE_COUNT)],
        capture_output=True,
        text=True,
        env={"ASAN_OPTIONS": "detect_leaks=0"},
    )

    assert result.returncode == 0, result.stderr
    print(result.stdout)
    latched_count, rejected_count = map(int, re.findall(r"\d+", result.stdout))
    assert min(latched_count, rejected_count) > LINE_COUNT / 10
