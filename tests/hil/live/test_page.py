import asyncio
import http.client
import itertools
import json
import os
import socket
import time
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest

import airsum
from hil.bench.opening import open_link
from hil.bench.settings import load_bench
from hil.errors import InputError
from hil.live import publisher
from hil.live.curve import MAX_POINTS, LearningCurve
from hil.live.faults import MAX_ENTRIES, FaultList
from hil.live.page import LivePage, open_page
from hil.live.server import HISTORY_LENGTH, PageContent, serve
from sim_backend.emulator.emulator import Emulator

TIMEOUT_S = 60


@pytest.fixture(scope="module")
def port():
    with open_page("a page") as page:
        yield urlsplit(page.address).port


def send_request(port, path="/", method="GET", host="127.0.0.1"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path, headers={"Host": f"{host}:{port}"})
        return connection.getresponse()


def find_server_process(port):
    return next(
        child
        for child in psutil.Process().children()
        if any(connection.laddr.port == port for connection in child.net_connections() if connection.status == "LISTEN")
    )


def test_server_listens_only_on_loopback(port):
    assert [
        connection.laddr.ip
        for connection in find_server_process(port).net_connections()
        if connection.status == "LISTEN"
    ] == ["127.0.0.1"]


@pytest.mark.parametrize("path", ["/", "/events", "/page.js", "/uplot/uPlot.iife.js"])
def test_server_rejects_post_requests_and_foreign_host_headers(port, path):
    assert send_request(port, path).status == send_request(port, path, host="localhost").status == 200
    assert send_request(port, path).getheader("Content-Security-Policy").startswith("default-src 'self'")
    assert send_request(port, path, host="rebound.example").status == 400
    assert send_request(port, path, "POST").status == 405


@pytest.mark.parametrize("invalid_port", [None, -1, 70_000])
def test_unavailable_port_is_named_in_the_error(port, invalid_port):
    with pytest.raises(InputError, match=str(invalid_port or port)), open_page("another", invalid_port or port):
        pass


def test_stalled_tab_blocks_neither_other_tabs_nor_shutdown(monkeypatch):
    monkeypatch.setattr(publisher, "REFRESH_INTERVAL_S", 0.001)
    with socket.socket() as stalled:
        with open_page("a page") as page:
            port = urlsplit(page.address).port
            server = find_server_process(port)
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stalled.connect(("127.0.0.1", port))
            stalled.sendall(b"GET /events HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
                connection.request("GET", "/events")
                events = connection.getresponse()
                for index in range(20):  # Far more data than a socket's buffers hold.
                    page.status = status = f"{index}" * 500_000
                    assert any(status.encode() in line for line in events)
        assert not server.is_running()


def test_run_continues_after_the_server_is_killed():
    with open_page("a page") as page:
        server = find_server_process(urlsplit(page.address).port)
        server.kill()
        page.show_round({"round": 1, "nmse_db": -20.0})
    assert page.get_content()["ending"]["ok"]


def test_late_subscriber_gets_current_content_and_bounded_history_then_changes():
    async def read_events():
        content = PageContent()
        for index in range(1000):
            content.apply_update({"title": "same", "status": index, "moment": index})
        events = content.stream_events()
        first = await anext(events)
        content.apply_update({"title": "same", "ending": "over"})
        return [
            json.loads(event.partition("data: ")[2]) for event in [first, *[remainder async for remainder in events]]
        ]

    assert asyncio.run(read_events()) == [
        {"title": "same", "status": 999, "moments": list(range(1000 - HISTORY_LENGTH, 1000))},
        {"ending": "over", "moments": []},
    ]


def test_curve_is_bounded_and_retains_its_endpoints():
    curve = LearningCurve()
    for index in range(1, 10_001):
        curve.add_round({"round": index, "loss": 1 / index if index % 2 else None})
    rounds = curve.get_columns()["round"]
    assert (rounds[0], rounds[-1]) == (1, 9999)
    assert MAX_POINTS / 2 <= len(rounds) <= MAX_POINTS + 1
    assert curve.get_columns()["loss"] == [1 / index for index in rounds]


def test_recurring_fault_is_counted_and_listed_first():
    faults = FaultList(itertools.count().__next__)
    for index in range(100):
        faults.add(f"fault {index}")
        faults.add("it slipped; check the cable", [2])
    first, second, *remainder = faults.get_entries()
    assert (first["summary"], first["remedy"], first["radios"], first["count"]) == (
        "it slipped",
        "check the cable",
        [2],
        100,
    )
    assert (second["summary"], len(remainder)) == ("fault 99", MAX_ENTRIES - 2)


def test_continuous_reports_of_one_cause_are_one_occurrence():
    faults = FaultList(lambda: 0.0)
    for _ in range(3):
        faults.add("it is unheard; check the cable", [2])
        faults.add("1 of 3 devices left out: it is unheard; check the cable")
    assert [(entry["summary"], entry["radios"], entry["count"]) for entry in faults.get_entries()] == [
        ("1 of 3 devices left out: it is unheard", [2], 1)
    ]


@pytest.mark.parametrize("is_loading_page", [False, True], ids=["reconnecting", "loading"])
def test_the_server_of_a_finished_run_waits_for_a_tab(monkeypatch, is_loading_page):
    async def fetch(listener, path):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with closing(writer):
            writer.write(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n".encode())
            return await reader.read()

    async def subscribe_late(listener, run_output):
        server_task = asyncio.create_task(serve(listener, min_uptime_s=0 if is_loading_page else TIMEOUT_S))
        with run_output:
            if is_loading_page:
                assert b"<html" in await fetch(listener, "/")
            run_output.write('{"ending": "finished"}\n')
        _, pending = await asyncio.wait([server_task], timeout=0.5)
        assert pending
        response = await fetch(listener, "/events")
        await server_task
        return response

    read_descriptor, write_descriptor = os.pipe()
    monkeypatch.setattr("hil.live.server.PAGE_LOAD_TIMEOUT_S", TIMEOUT_S)
    with os.fdopen(read_descriptor) as stdin, os.fdopen(write_descriptor, "w") as run_output:
        monkeypatch.setattr("sys.stdin", stdin)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            assert b'"ending":"finished"' in asyncio.run(subscribe_late(listener, run_output))


@pytest.mark.needs("libiio0")
def test_radio_unplugged_between_calls_is_reported_immediately():
    page = LivePage("a page", has_sums=True)
    with Emulator({"devices": 2, "carrier_hz": 915e6, "clock": "shared"}, lock_step=True) as emulator:
        with open_link(load_bench(emulator.pluto_bench())) as link, page.observe_link(link):
            link.acquire_lock()
            emulator.unplug(1)
            deadline = time.monotonic() + TIMEOUT_S
            while not (entries := [entry for entry in page.get_content()["faults"] if ": cannot" in entry["summary"]]):
                assert time.monotonic() < deadline
                time.sleep(0.05)
            emulator.replug(1)
        assert entries[0]["radios"] == [1]


@pytest.mark.slow
def test_python_api_serves_the_page_with_the_full_curve_after_resume(tmp_path, capsys, monkeypatch):
    final_content = {}
    monkeypatch.setattr(LivePage, "show_ending", lambda page, *_, **__: final_content.update(page.get_content()))
    settings = {"bench": {"backend": "symbol", "devices": 2}, "evaluate_every": 1}
    without_page = airsum.run(rounds=2, out=tmp_path, **settings)
    with_page = airsum.run(rounds=2, live=True, **settings)
    assert capsys.readouterr().out.startswith("Live page: http://127.0.0.1:")
    assert final_content["curve"]["loss"] == with_page.table["loss"].tolist() == without_page.table["loss"].tolist()
    airsum.run(rounds=3, out=tmp_path, resume=True, live=True, **settings)
    assert final_content["curve"]["round"] == [1, 2, 3]
