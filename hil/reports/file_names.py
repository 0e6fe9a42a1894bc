"""Names of exported files. A name depends only on its own figure or table, never on the others or on their order."""

import hashlib
import re
from collections.abc import Iterable

from hil.results.sweep.layout import Label

MAX_STEM_LENGTH = 120
DIGEST_LENGTH = 8
LOSSLESS_LABEL = re.compile(r"[a-z][a-z0-9]*([ _][a-z0-9]+)*")
"""Text that `encode_label` can encode without a digest."""


def slugify(text: str) -> str:
    """Return the ASCII letters and digits of `text` in lower case, with a hyphen between the words."""
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))


def encode_label(label: Label) -> str:
    """Return a part of a file name that differs for different labels, also on a case-insensitive file system."""
    if not isinstance(label, str):
        return slugify(str(label).replace("-", " minus "))
    if LOSSLESS_LABEL.fullmatch(label):
        return label.replace(" ", "-")
    return join_stem([slugify(re.sub(r"(?<!\w)-(?=\d)", " minus ", label)), _compute_digest(label)])


def join_stem(parts: Iterable[str]) -> str:
    """Join the non-empty `parts`. A stem above `MAX_STEM_LENGTH` is truncated and ends in the full stem's digest."""
    stem = "-".join(filter(None, parts))
    if len(stem) <= MAX_STEM_LENGTH:
        return stem
    return f"{stem[: MAX_STEM_LENGTH - DIGEST_LENGTH - 1]}-{_compute_digest(stem)}"


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:DIGEST_LENGTH]
