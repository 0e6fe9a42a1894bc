"""A MkDocs hook that adds the Markdown files of the repository's root to the site, with the README as its index."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
ROOT_FILE_BY_PAGE = {
    "index.md": "README.md",
    "changelog.md": "CHANGELOG.md",
    "contributing.md": "CONTRIBUTING.md",
    "license.md": "LICENSE",
}


def on_files(files, config):
    for page, file_name in ROOT_FILE_BY_PAGE.items():
        text = (ROOT / file_name).read_text(encoding="utf-8").replace("](docs/", "](")
        for linked_page, linked_file_name in ROOT_FILE_BY_PAGE.items():
            text = text.replace(f"]({linked_file_name}", f"]({linked_page}")
        files.append(File.generated(config, page, content=text))
