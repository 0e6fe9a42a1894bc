"""The page in Chromium. Every wait is for a condition, with a timeout that only a hang can reach."""

import re
import signal
from urllib.parse import urlsplit

import pytest
import yaml
from selenium.webdriver.support.wait import WebDriverWait

from hil.live.page import open_page
from sim_backend.emulator.emulator import Emulator
from tests.browser import open_chromium
from tests.hil.live.monitored_bench import WAVEFORM_BENCH, open_monitored_bench

pytestmark = pytest.mark.needs("chromium", "chromium-driver")

TIMEOUT_S = 120
COUNT_COLOURS = """
const canvas = document.querySelector(arguments[0]);
if (!canvas) return 0;
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return new Set(new Uint32Array(data.buffer)).size;
"""
COUNT_ACCURACY_PIXELS = """
const canvas = document.querySelector("#curve canvas");
if (!canvas) return 0;
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return new Uint32Array(data.buffer).filter((pixel) => pixel === 0xffe9b456).length;  // --first, as ABGR.
"""
IS_UNCLIPPED = """
const box = document.querySelector(arguments[0]).getBoundingClientRect();
const element = document.elementFromPoint(box.left + box.width / 2, box.bottom - 2);
return Boolean(element?.closest(arguments[0]));
"""
PLOTS = ("#spectrum canvas", "#waterfall", "#angles canvas", "#response canvas", "#sum canvas", "#curve canvas")


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    yield Tab(browser)
    problems = [entry["message"] for entry in browser.get_log("browser") if entry["source"] != "network"]
    browser.get("about:blank")
    assert not problems


class Tab:
    def __init__(self, browser):
        self.open_url, self.run_script = browser.get, browser.execute_script
        self._wait = WebDriverWait(browser, TIMEOUT_S, 0.1)

    def get_texts(self, selector):
        """Return the texts of the visible elements that match `selector`."""
        query = "[...document.querySelectorAll(arguments[0])]"
        return self.run_script(
            f"return {query}.filter((node) => node.offsetParent).map((node) => node.innerText)", selector
        )

    def wait_until(self, condition):
        return self._wait.until(lambda _: condition())

    def wait_for_text(self, selector, pattern):
        return self.wait_until(lambda: re.search(pattern, "\n".join(self.get_texts(selector))))

    def wait_for_drawing(self, canvas):
        return self.wait_until(lambda: self.run_script(COUNT_COLOURS, canvas) > 10)


def write_bench_file(directory, name="bench.yaml", **settings):
    (directory / name).write_text(yaml.safe_dump(settings))
    return name


@pytest.mark.needs("libiio0")
def test_emulator_faults_are_shown_for_the_affected_radio(tab, start_command, tmp_path):
    with Emulator({"devices": 3, "carrier_hz": 915e6, "clock": "tcxo"}, lock_step=True) as emulator:
        process, address = start_command("watch", "--bench", emulator.write(tmp_path / "pluto.yaml"))
        names = [f"transmitter {index} ({radio.uri})" for index, radio in enumerate(emulator.transmitters)]
        tab.open_url(address)
        tab.wait_for_text("#figures", r"NMSE -[2-4]\d")
        assert tab.get_texts("#level") == ["simulated, emulated bench"]
        for name in names:
            tab.wait_for_text("#radios tr", rf"{re.escape(name)}.*\t\d+ dB\t-?\d+ Hz\t\d+\.\d°")
        for canvas in PLOTS:
            tab.wait_for_drawing(canvas)

        emulator.plant({"kind": "dead_antenna", "radio": 1})
        tab.wait_for_text("#faults li", rf"cannot hear {re.escape(names[1])}\s+Check the antennas")
        tab.wait_until(lambda: [names[1] in row for row in tab.get_texts("#radios .faulty")] == [True])

        emulator.unplug(2)
        tab.wait_for_text("#notice", rf"airsum has stopped: .*{re.escape(names[2])}")
        tab.wait_for_text("#radios .faulty", re.escape(names[2]))
        assert process.wait(TIMEOUT_S) == 1
    fetched_urls = tab.run_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert fetched_urls
    assert all(url.startswith(address) for url in fetched_urls)


def test_page_shows_symbol_bench_training_until_the_process_is_killed(tab, start_command, tmp_path):
    bench = write_bench_file(tmp_path, backend="symbol", devices=5, mirrors={"count": 3})
    process, address = start_command(
        "run", "--live", "--bench", bench, "--set", "rounds=1000000", "--set", "evaluate_every=1"
    )
    tab.open_url(address)
    tab.wait_for_text("#figures", r"Round [\d,]+\s+Accuracy [6-9]\d\.\d%")
    assert tab.get_texts("#curve-title") == ["Learning curve"]
    assert tab.wait_for_drawing("#curve canvas")
    assert tab.wait_for_drawing("#sum canvas")
    assert [len(row.split()) for row in tab.get_texts("#gains tr")] == [8, *[9] * 5]
    assert len(tab.get_texts("#mirrors b")) == 3
    assert not tab.get_texts("#spectrum, #angles, #response, #notice")
    process.kill()
    tab.wait_for_text("#notice", "airsum has died")


def test_survey_page_shows_gains_and_completion_and_escapes_names(tab, start_command, tmp_path):
    bench = write_bench_file(tmp_path, **WAVEFORM_BENCH, mirrors={"count": 2}, carriers_hz=[915e6, 925e6])
    name, pause = "<img src=x onerror=alert(1)>.nc", "test {placement} = 0 || read line"
    process, address = start_command(
        "survey", "--live", "--bench", bench, "--out", name, "--placements", 2, "--move", pause
    )
    tab.open_url(address)
    tab.wait_for_text("#figures", "Placement 2 of 2")
    tab.wait_for_text("#gains tr", r"0\s+1\s+2\s+3")
    assert tab.get_texts("#gains caption") == ["915 MHz", "925 MHz"]
    assert tab.get_texts("#sounded") == ["placement 1, relative dB"]
    assert tab.get_texts("#gains table:first-child td") != tab.get_texts("#gains table:last-child td")
    assert tab.get_texts("#title") == [f"airsum survey: {name}"]
    assert not tab.get_texts("img, #sum, #curve")
    process.communicate("\n", TIMEOUT_S)
    tab.wait_for_text("#notice", "airsum has finished")
    assert process.returncode == 0


def test_sigterm_stops_watch_without_error_output(tab, start_command, tmp_path):
    process, address = start_command("watch", "--bench", write_bench_file(tmp_path, backend="symbol", devices=40))
    tab.open_url(address)
    tab.wait_for_text("#lock", "the first 32 of 40")
    process.send_signal(signal.SIGTERM)
    tab.wait_for_text("#notice", "airsum was stopped")
    assert (process.communicate(timeout=TIMEOUT_S), process.returncode) == (("", ""), 0)


def test_tab_reconnects_to_each_run_on_its_port_without_reloading(tab):
    with open_page("run 0") as page, open_monitored_bench(page, WAVEFORM_BENCH) as monitored:
        monitored.run_round()
        page.show_fault("a fault of run 0")
        tab.open_url(page.address)
        tab.wait_for_text("#faults", "(?i)a fault of run 0")
        tab.wait_for_drawing("#sum canvas")
        tab.run_script("window.isSameDocument = true")
    for index in range(1, 4):
        tab.wait_for_text("#notice", "airsum has finished")
        with open_page(f"run {index}", urlsplit(page.address).port):
            tab.wait_for_text("#title", f"run {index}")
            assert tab.get_texts("#faults li") == ["None so far."]
            assert not tab.get_texts("#radios tr, #gains table, #sum canvas, #spectrum canvas, #notice.ok")
    assert tab.run_script("return window.isSameDocument")


def test_values_are_cleared_when_the_lock_is_lost(tab):
    with open_page("a page") as page, open_monitored_bench(page, WAVEFORM_BENCH) as monitored:
        tab.open_url(page.address)
        monitored.run_round()
        tab.wait_for_text("#radios", r"\d+ dB\t-?\d+ Hz")
        tab.wait_for_text("#gains", r"\d")
        monitored.link.rig.air.plant({"kind": "dead_antenna", "radio": "receiver"})
        assert monitored.run_round().skipped
        tab.wait_for_text("#figures", "round skipped")
        tab.wait_for_text("#lock", "Searching")
        assert set(tab.get_texts("#radios td:not(:first-child)")) == {"\N{EN DASH}"}
        assert not tab.get_texts("#response canvas, #gains table, #sum canvas")


def test_lock_status_is_cleared_when_the_process_hangs_or_is_killed(tab, start_command, tmp_path):
    process, address = start_command("watch", "--bench", write_bench_file(tmp_path, **WAVEFORM_BENCH))
    tab.open_url(address)
    tab.wait_for_text("#transmitters", r"(?s)Locked.*\d+ dB")
    try:
        process.send_signal(signal.SIGSTOP)
        tab.wait_for_text("#lock", "No data")
        assert "dB" not in tab.get_texts("#radios")[0]
    finally:
        process.send_signal(signal.SIGCONT)
    tab.wait_for_text("#transmitters", r"(?s)Locked.*\d+ dB")
    process.kill()
    tab.wait_for_text("#lock", "Not streaming")
    assert "dB" not in tab.get_texts("#radios")[0]


def test_every_antenna_and_carrier_has_a_labelled_table_that_is_not_clipped(tab):
    bench = {"backend": "symbol", "devices": 4, "mirrors": {"count": 4}, "antennas": 2, "carriers_hz": [915e6, 925e6]}
    with open_page("a page") as page, open_monitored_bench(page, bench) as monitored:
        monitored.run_round()
        tab.open_url(page.address)
        tab.wait_for_text("#mirrors", r"state \d+, 9[12]5 MHz, both antennas")
    expected = [f"{carrier_mhz} MHz, antenna {antenna}" for carrier_mhz in (915, 925) for antenna in (0, 1)]
    assert tab.get_texts("#gains caption") == expected
    assert len([int(text) for text in tab.get_texts("#gains td")]) == 4 * 4 * 16
    assert tab.run_script("const box = document.getElementById('gains'); return box.scrollHeight <= box.clientHeight")


def test_single_scored_round_is_drawn_as_a_marker(tab):
    with open_page("a page") as page:
        page.show_round({"round": 1, "accuracy": 0.5, "loss": 1.0, "nmse_db": -20.0})
        tab.open_url(page.address)
        tab.wait_for_text("#figures", "Accuracy 50.0%")
    assert tab.wait_until(lambda: tab.run_script(COUNT_ACCURACY_PIXELS)) > 20


def test_faulty_radios_are_counted_and_listed_first(tab, monkeypatch):
    with open_page("a page") as page, open_monitored_bench(page, WAVEFORM_BENCH | {"devices": 32}) as monitored:
        tab.open_url(page.address)
        tab.wait_for_text("#fault-count", "0 of 32 with a fault")
        monkeypatch.setattr("hil.live.faults.RECENT_S", TIMEOUT_S)
        page.show_fault(f"{monitored.link.sender_name(27)} underflowed")
    tab.wait_for_text("#fault-count", "1 of 32 with a fault")
    assert [row.split()[2] for row in tab.get_texts("#radios tr")[1:4]] == ["27", "0", "1"]
    assert tab.run_script(IS_UNCLIPPED, "#radios .faulty")
