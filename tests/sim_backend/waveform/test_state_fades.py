"""A fade that is limited to some mirror states."""

import numpy as np
import pytest

from hil.bench.settings import load_bench
from hil.errors import InputError

BENCH = {"backend": "waveform", "devices": 2, "carrier_hz": 915e6, "mirrors": {"count": 2}}
FADE = {"kind": "fade", "radio": 1, "gain_db": -20}


def get_true_gains(settings):
    with load_bench(settings).open(0) as rig:
        return rig.air.true_gains(range(4))


@pytest.mark.parametrize(
    ("states", "dead_mirrors", "expected"),
    [(None, [], [0.1] * 4), ([0, 3], [], [0.1, 1, 1, 0.1]), ([0], [1], [0.1, 1, 0.1, 1])],
)
def test_a_fade_applies_only_in_the_states_that_the_mirrors_actually_take(states, dead_mirrors, expected):
    bench = BENCH | {"mirrors": {"count": 2, "dead": dead_mirrors}}
    ratios = get_true_gains(bench | {"faults": [FADE | {"states": states}]}) / get_true_gains(bench)
    np.testing.assert_allclose(ratios, [[1] * 4, expected], rtol=1e-5)


@pytest.mark.parametrize("states", [[4], [], [-1]])
def test_states_that_the_bench_lacks_are_rejected(states):
    with pytest.raises(InputError, match=r"faults\.0"):
        load_bench(BENCH | {"faults": [FADE | {"states": states}]})
