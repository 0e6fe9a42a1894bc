"""The pages as Chromium lays them out, at the widths of a laptop and a phone."""

from pathlib import Path

import pytest

from hil.channel.independence import analyse
from hil.cli.commands.report import command as report
from hil.experiments.survey import take_survey
from hil.reports.independence.page import write_report
from hil.results.surveys import read_survey
from tests.browser import open_chromium
from tests.synthetic_sweeps import create_synthetic_sweep

pytestmark = pytest.mark.needs("chromium", "chromium-driver")
VIEWPORTS = ((1280, 800), (390, 844))


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as driver:
        yield driver


def open_page(browser, page_path, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(page_path.as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert "`" not in browser.find_element("tag name", "body").text


def test_a_sweep_links_exactly_its_exported_files(browser, tmp_path):
    def create_rounds(_, seed):
        return "try `backend: waveform` <b>" if seed else {"mse": [1]}

    settings = {"task": "sum", "seeds": 2, "plots": [{"y": "mse"}], "title": "W" * 80}
    page_path = tmp_path / "a #1 & 50%.html"
    report([create_synthetic_sweep(tmp_path / "study", settings, create_rounds)], page_path)
    for viewport in VIEWPORTS:
        open_page(browser, page_path, *viewport)
    linked_paths = {Path.from_uri(link.get_attribute("href")) for link in browser.find_elements("tag name", "a")}
    assert linked_paths == set(tmp_path.glob("a *-*/*"))
    assert {path.suffix for path in linked_paths} == {".pdf", ".csv", ".tex"}
    assert browser.find_element("xpath", "//td[code]").text == "try backend: waveform <b>"


def test_the_verdict_a_dead_mirror_and_the_advice_are_visible_without_scrolling(browser, tmp_path):
    bench = {"backend": "symbol", "devices": 4, "mirrors": {"count": 3, "model": "coupled", "dead": [1]}}
    take_survey(bench, tmp_path / "room.nc", placements=8)
    write_report(tmp_path / "room.html", analyse(read_survey(tmp_path / "room.nc"), up_to=2), "room.nc")
    for width, height in VIEWPORTS:
        open_page(browser, tmp_path / "room.html", width, height)
        for prefix in ("Verdict: correlated", "Mirror 1 is dead", "Offer states"):
            assert browser.find_element("xpath", f"//*[starts-with(text(), '{prefix}')]").rect["y"] < height - 50
