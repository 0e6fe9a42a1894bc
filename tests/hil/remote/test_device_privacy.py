"""Each `PrivateRelease` stands for one process, and all use the ledger of one key."""

import numpy as np
import pytest

from hil.aggregation.privacy.settings import PrivacySettings
from hil.errors import InputError
from hil.remote import device_privacy
from hil.remote.device_privacy import PrivateRelease
from hil.results.files import write_json
from hil.updates import Dense

UPDATES = Dense(np.ones((1, 4)), np.array([0]))


@pytest.fixture
def releases(tmp_path):
    settings = PrivacySettings(epsilon=8, clip_norm=1, rounds=3)
    return [PrivateRelease(settings, tmp_path / "device-0.privacy.json") for _ in range(2)]


def test_processes_with_one_key_share_one_budget(releases):
    for index in (0, 1, 0):
        releases[index](UPDATES)
    for release in releases:
        with pytest.raises(InputError, match="has spent its budget"):
            release(UPDATES)


def test_reported_epsilon_covers_the_releases_of_all_processes(releases):
    epsilons = []
    for index in (0, 1, 0):
        releases[index](UPDATES)
        epsilons.append(releases[index].compute_loss().epsilon)
    assert 0 < epsilons[0] < epsilons[1] < epsilons[2] == pytest.approx(8)


def test_no_other_release_occurs_until_the_ledger_is_written(releases, monkeypatch, tmp_path):
    def write_after_concurrent_release(path, content):
        with pytest.raises(InputError, match="being written by another process"):
            releases[1](UPDATES)
        write_json(path, content)

    monkeypatch.setattr(device_privacy, "write_json", write_after_concurrent_release)
    releases[0](UPDATES)
    assert (tmp_path / "device-0.privacy.json").exists()
