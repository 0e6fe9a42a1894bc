"""Updates that are stored in a file or on a GPU. CPU tensors take the same code path as GPU tensors."""

import errno

import numpy as np
import pytest
import torch

from hil.errors import AirsumError
from hil.experiments.configuration.experiment import load_setup
from hil.learning import round_updates
from hil.learning.round_updates import DenseSegment, RoundUpdates, UpdateBlock
from hil.schemes.registry import make_scheme
from tests.cuda import parametrize_torch_device

ROWS = np.random.default_rng(0).standard_normal((4, 40_001), dtype=np.float32) + 0.5
WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4])


def create_updates(rows):
    return RoundUpdates(
        np.arange(4),
        (UpdateBlock([DenseSegment(part[:, :9]), DenseSegment(part[:, 9:])]) for part in (rows[:1], rows[1:])),
    )


def estimate_mean(rows, **scheme):
    bench = {"backend": "symbol", "devices": 4, "channel_knowledge": "perfect", "mirrors": {"count": 2}}
    with load_setup({}, bench).bench.open(0) as link:
        return make_scheme(scheme).aggregate(create_updates(rows), WEIGHTS, link, np.random.default_rng(0)).estimate


@parametrize_torch_device
@pytest.mark.parametrize("packing", ["real", "iq"])
def test_noise_drawn_on_the_compute_device_is_seeded_and_has_the_host_noises_power(device, packing):
    host_estimate = estimate_mean(ROWS, packing=packing)
    device_estimate, repeated_estimate = (
        estimate_mean(torch.tensor(ROWS, device=device), packing=packing) for _ in range(2)
    )
    np.testing.assert_array_equal(device_estimate, repeated_estimate)
    assert not np.allclose(device_estimate, host_estimate, atol=1e-3)
    assert np.mean((device_estimate - WEIGHTS @ ROWS) ** 2) == pytest.approx(
        np.mean((host_estimate - WEIGHTS @ ROWS) ** 2), rel=0.04
    )


@pytest.mark.parametrize("kind", ["ideal", "mirror", "truncated_inversion", "tdma", "majority_vote"])
def test_schemes_read_updates_from_a_file_without_holding_all_rows(monkeypatch, kind):
    expected = estimate_mean(ROWS, kind=kind)
    monkeypatch.setattr(round_updates, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.delattr(RoundUpdates, "dense")
    np.testing.assert_array_equal(estimate_mean(ROWS, kind=kind), expected)


def test_the_error_for_a_full_disk_suggests_tmpdir(monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(round_updates, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(round_updates.pickle, "dump", raise_disk_full)
    with pytest.raises(AirsumError, match=r"No space left.*TMPDIR"):
        create_updates(ROWS)
