"""A MkDocs hook that makes the definition of a key the first result of a search for its full name.

keys.md lists every key under a heading that links to the page that explains it. The definition is the table row,
paragraph or list item that starts with the key, or else the first one that names it.
"""

import re
from pathlib import Path

from mkdocs.plugins import event_priority

DEFINITION_BOOST = 100
BLOCK_PATTERN = re.compile(r"<(tr|p|li)>(.*?)</\1>", re.DOTALL)
LISTING_PAGES = ("keys.md", "changelog.md")
SHARED_BENCH_PAGES = ("channel.md", "physical-layer.md", "antennas.md")
"""The pages that define keys of several backends."""
PAGES_BY_PREFIX = {"data": ["learning.md"], "training": ["learning.md", "scheduling.md"], "privacy": ["privacy.md"]}
BLOCK_START = r"\A\s*(<td>)?(<code>[^<]*</code>(, | and ))*"
blocks_by_page = {}


def on_page_content(content, page, **_):
    """Give an anchor to each table row, paragraph and list item that contains code."""
    blocks = blocks_by_page[page.file.src_uri] = []

    def add_anchor(match):
        if "<code>" not in match[2]:
            return match[0]
        anchor = f"block-{len(blocks)}"
        blocks.append((f"{page.url}#{anchor}", match[2]))
        return f'<{match[1]} id="{anchor}">{match[2]}</{match[1]}>'

    return BLOCK_PATTERN.sub(add_anchor, content)


def find_definition(key, linked_pages):
    """Return the URL and the HTML of the block that defines `key`, such as `scheme.pilot_repeats`."""
    parts = key.split(".")
    full_name = f"<code>{re.escape(key)}[<:]"
    any_name = f"<code>({'|'.join(re.escape('.'.join(parts[start:])) for start in range(len(parts)))})[<:]"
    topic_pages = PAGES_BY_PREFIX.get(parts[0], linked_pages)
    other_pages = [*SHARED_BENCH_PAGES, *(page for page in blocks_by_page if page not in LISTING_PAGES)]
    searches = [
        (topic_pages, BLOCK_START + any_name),
        (other_pages if len(parts) > 1 else SHARED_BENCH_PAGES, BLOCK_START + full_name),
        (topic_pages, any_name),
        (other_pages, full_name),
        (["keys.md"], full_name),
    ]
    return next(
        block
        for pages, pattern in searches
        for page in pages
        for block in blocks_by_page[page]
        if re.search(pattern, block[1])
    )


@event_priority(50)
def on_post_build(config):
    """Add a search entry for each definition: after the entries of the pages, but before the index is written."""
    linked_pages_by_key = {}
    for section in Path(config.docs_dir, "keys.md").read_text(encoding="utf-8").split("\n## ")[1:]:
        linked_page = re.search(r"\]\(([^)#]+)", section)[1]
        for key in re.findall(r"^\| `(.*?)`", section, re.MULTILINE):
            linked_pages_by_key.setdefault(key, []).append(linked_page)
    keys_by_block = {}
    for key, linked_pages in linked_pages_by_key.items():
        keys_by_block.setdefault(find_definition(key, linked_pages), []).append(key)
    config.plugins["material/search"].search_index.entries += [
        {"location": url, "title": ", ".join(keys), "text": re.sub(r"<.*?>", "", block), "boost": DEFINITION_BOOST}
        for (url, block), keys in keys_by_block.items()
    ]
