import subprocess
import sys
from importlib.util import find_spec

import pytest

PROGRAM = """
import gc, sys
from hil.shutdown import preload_library, register_fast_shutdown

frozen_count = gc.get_freeze_count()
preload_library("colorsys")
assert gc.get_freeze_count() == frozen_count
register_fast_shutdown()
preload_library("colorsys")
assert "colorsys" in sys.modules and gc.get_freeze_count() > frozen_count and gc.isenabled()

class Cycle:
    def __del__(self):
        print("finalized")

cycle = Cycle()
cycle.itself = cycle
del cycle
"""


def test_only_airsums_processes_freeze_objects_and_later_garbage_is_finalized():
    completed = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert (completed.stdout, completed.stderr) == ("finalized\n", "")


@pytest.mark.skipif(not find_spec("triton"), reason="this build of PyTorch has no Triton")
def test_triton_reports_no_leak_at_exit():
    program = "from hil.shutdown import register_fast_shutdown; register_fast_shutdown(); import triton"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""
