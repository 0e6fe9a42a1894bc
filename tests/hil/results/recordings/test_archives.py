"""Recordings in SigMF archives."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import sigmf

from hil.errors import InputError
from hil.experiments.replay import replay

META_PATH = Path(__file__).parents[1] / "recording-format-1" / "00001-round-1-used.sigmf-meta"
DATA_PATH = META_PATH.with_suffix(".sigmf-data")


@pytest.mark.parametrize("name", ["burst.sigmf", "burst.sigmf.gz", "burst.sigmf.zip"])
def test_an_archive_replays_like_its_pair_unless_it_is_truncated(tmp_path, name):
    path = tmp_path / name
    sigmf.fromfile(META_PATH).archive(path)
    np.testing.assert_array_equal(replay(path).values, replay(META_PATH).values)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="not an intact SigMF archive"):
        replay(path)


def test_an_archive_of_several_recordings_must_be_extracted(tmp_path):
    np.roll(np.fromfile(DATA_PATH, np.complex64), 1).tofile(tmp_path / "other")
    with tarfile.open(tmp_path / "all.sigmf", "w") as archive:
        archive.add(META_PATH, "a.sigmf-meta")
        archive.add(tmp_path / "other", "a.sigmf-data")
        archive.add(META_PATH, "b.sigmf-meta")
        archive.add(DATA_PATH, "b.sigmf-data")
    with pytest.raises(InputError, match="if it holds several, extract it"):
        replay(tmp_path / "all.sigmf")


def test_a_dataset_that_the_metadata_names_is_not_read(tmp_path):
    metadata = json.loads(META_PATH.read_text())
    metadata["global"]["core:dataset"] = "other"
    (tmp_path / "other").write_bytes(bytes(80))
    (tmp_path / "burst.sigmf-meta").write_text(json.dumps(metadata))
    shutil.copy(DATA_PATH, tmp_path / "burst.sigmf-data")
    assert replay(tmp_path / "burst.sigmf-meta").matches_recording
