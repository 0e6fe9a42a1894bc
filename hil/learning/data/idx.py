"""Reads the four IDX files in which MNIST and Fashion-MNIST are published."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from hil.arrays import Ints
from hil.errors import InputError

IDX_FILES = (("train-images", 3), ("train-labels", 1), ("t10k-images", 3), ("t10k-labels", 1))
"""The prefix of each file's name, and the file's number of dimensions."""
FILE_NAME_PATTERNS = ("{}-idx{}-ubyte", "{}-idx{}-ubyte.gz", "{}.idx{}-ubyte")
"""The last is the name stored in MNIST's archives, which some extraction tools restore."""
UINT8_TYPE_CODE = 8


def find_idx_files(directory: Path) -> list[Path]:
    """Return those of the four files that exist in `directory`."""
    candidates = ([directory / pattern.format(*file) for pattern in FILE_NAME_PATTERNS] for file in IDX_FILES)
    return [path for paths in candidates if (path := next(filter(Path.is_file, paths), None))]


def read_idx_files(paths: list[Path]) -> list[tuple[Ints, Ints]]:
    """Return the training and test splits, each as images (sample_count, height, width) and labels (sample_count,)."""
    arrays = [_read_array(path, ndim) for path, (_, ndim) in zip(paths, IDX_FILES, strict=True)]
    splits = list(zip(arrays[0::2], arrays[1::2], strict=True))
    for path, (images, labels) in zip(paths[0::2], splits, strict=True):
        if len(images) != len(labels):
            raise InputError(f"{path} has {len(images)} images for {len(labels)} labels; download both files again")
    return splits


def _read_array(path: Path, ndim: int) -> Ints:
    try:
        raw_bytes = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if not raw_bytes.startswith(bytes([0, 0, UINT8_TYPE_CODE, ndim])):
            raise ValueError("no IDX header")
        shape = np.frombuffer(raw_bytes, ">u4", ndim, offset=4)
        return np.frombuffer(raw_bytes, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}); download it again") from error
