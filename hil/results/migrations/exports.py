"""Recognizing the exported files of a report of format 1 or 2, which stored no index of them."""

import html
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

MAX_STEM_LENGTH = 120


def find_unindexed_exports(page_path: Path, existing_paths: Sequence[Path]) -> list[Path]:
    """Return those of `existing_paths` that are named after a title on the page."""
    if not existing_paths or not page_path.exists():
        return []
    titles = re.findall(r'(?:<h2>|<img alt=")([^<"]*)', page_path.read_text(encoding="utf-8", errors="replace"))
    title_words = (re.findall(r"[a-z0-9]+", html.unescape(title).lower()) for title in titles)
    stem_counts = Counter("-".join(words)[:MAX_STEM_LENGTH] for words in title_words)
    stems = {
        *stem_counts,
        *(f"{stem}_{copy_number}" for stem, count in stem_counts.items() for copy_number in range(2, count + 1)),
    }
    return [path for path in existing_paths if path.stem in stems]
