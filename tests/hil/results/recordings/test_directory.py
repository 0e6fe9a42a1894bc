"""The recording directory and its size limit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.errors import InputError
from hil.results.recordings.directory import RecordingDirectory, list_recordings

MB_PER_BYTE = 1e-6


def test_used_bursts_are_evicted_before_older_corrupted_ones_across_a_resume(tmp_path):
    (tmp_path / "mine.sigmf-meta").write_text("{}")
    directory = RecordingDirectory(tmp_path, 40 * MB_PER_BYTE)
    for index, outcome in enumerate(["used", "spoiled", "used", "spoiled", "used"], 1):
        directory.add_recording(index, outcome, b"{}", bytes(8))
    directory = RecordingDirectory(tmp_path, 40 * MB_PER_BYTE, resuming=True)
    for index in (5, 6, 7):
        directory.add_recording(index, "used", b"{}", bytes(8))
    assert [(entry.sequence_number, entry.round) for entry in list_recordings(tmp_path)] == [
        (2, 2),
        (4, 4),
        (7, 6),
        (8, 7),
    ]
    assert (tmp_path / "mine.sigmf-meta").exists()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(["used", "spoiled", "failure"]), st.integers(0, 98)), max_size=6))
def test_eviction_meets_the_limit_and_keeps_the_latest_recording(tmp_path_factory, recordings):
    directory = RecordingDirectory(tmp_path_factory.mktemp("limit"), 100 * MB_PER_BYTE)
    for index, (outcome, size_bytes) in enumerate(recordings):
        directory.add_recording(index, outcome, b"{}", bytes(size_bytes))
        assert sum(path.stat().st_size for path in directory.path.iterdir()) <= 100
        assert list_recordings(directory.path)[-1].round == index


@pytest.mark.parametrize("limit_mb", [0, -1, float("inf"), float("nan")])
def test_a_limit_must_be_a_positive_number(tmp_path, limit_mb):
    with pytest.raises(InputError, match="--record-limit"):
        RecordingDirectory(tmp_path, limit_mb)
