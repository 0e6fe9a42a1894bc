"""The manual's site builds without a warning, and works from disk."""

import re
from pathlib import Path

import pytest

from tests.browser import open_chromium

ROOT = Path(__file__).parents[1]
TIMEOUT_S = 120
PHONE_WIDTH = 390
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    directory = tmp_path_factory.mktemp("site")
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(directory)))  # It is strict, so a warning raises.
    return directory


def test_python_reference_shows_the_docstrings(site_directory):
    assert "Train a model over the air." in (site_directory / "python-reference.html").read_text()


def test_equations_are_typeset(site_directory):
    assert "<msqrt>" in (site_directory / "schemes.html").read_text()
    assert [page.name for page in site_directory.rglob("*.html") if "arithmatex" in page.read_text()] == []


def test_notebook_shows_its_outputs(site_directory):
    page = (site_directory / "tutorials" / "first-study.html").read_text()
    assert "Simulated on the symbol bench" in page
    assert "data:image/svg+xml" in page


def test_index_page_loads_no_remote_script_or_style(site_directory):
    urls = re.findall(r'<(?:script|link)[^>]* (?:src|href)="([^"]+)"', (site_directory / "index.html").read_text())
    assert "site.js" in urls
    assert [url for url in urls if "//" in url] == []


@pytest.mark.needs("chromium", "chromium-driver")
def test_search_from_disk_lists_the_definition_of_a_key_first(site_directory):
    with open_chromium() as browser:
        browser.get((site_directory / "index.html").as_uri() + "?q=scheme.pilot_repeats")
        browser.implicitly_wait(TIMEOUT_S)
        first_section = browser.find_element("css selector", ".md-search-result__link[href*='#']")
        browser.get(first_section.get_attribute("href"))
        definition = browser.find_element("css selector", ":target").text
    assert definition.startswith("scheme.pilot_repeats")
    assert "pilot symbols" in definition


@pytest.mark.needs("chromium", "chromium-driver")
def test_tables_fit_a_phone(site_directory):
    script = "return [...document.querySelectorAll('article table')].map((table) => table.scrollWidth)"
    with open_chromium(PHONE_WIDTH, 800) as browser:
        for page in ("keys.html", "papers.html", "performance.html"):
            browser.get((site_directory / page).as_uri())
            assert max(browser.execute_script(script)) <= PHONE_WIDTH, page
