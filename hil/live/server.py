"""The page's web server. It runs in a separate process, so that no browser can stall the radios.

It prints its address, and then reads one JSON object per line from standard input. Each key replaces that part of the
page, except that `moment` is appended to the history. The input closes when the run exits, even by `kill -9`.
"""

import asyncio
import json
import os
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

HOST = "127.0.0.1"
HISTORY_LENGTH = 120
SHUTDOWN_GRACE_S = 1
"""The timeout for delivering the last message to a stalled tab."""
RECONNECT_MS = 200
"""The interval at which a disconnected tab reconnects, which lets it find the next run on a fixed port."""
MIN_UPTIME_S = 1.0
"""On a fixed port, the server waits this long from its start for a reconnecting tab, even if the run has ended."""
PAGE_LOAD_TIMEOUT_S = 3.5
"""The timeout for a tab that is loading the page, which would stay blank without its scripts."""
STATIC_DIRECTORY = Path(__file__).with_name("static")
HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]
CRASH_UPDATE = {
    "ending": {"ok": False, "text": "airsum has died without a message. Perhaps it was killed, or it crashed."}
}


class PageContent:
    """The page's versioned content. Nothing is queued: a ready tab gets all changes since its last message."""

    def __init__(self) -> None:
        self._version = 0
        self._parts: dict[str, tuple[int, Any]] = {}
        self._history: deque[tuple[int, Any]] = deque(maxlen=HISTORY_LENGTH)
        self._changed = asyncio.Event()
        self._subscribed = asyncio.Event()
        self._subscriber_deadline_s = 0.0

    @property
    def has_ended(self) -> bool:
        return "ending" in self._parts

    def apply_update(self, update: dict[str, Any]) -> None:
        self._version += 1
        for name, part in update.items():
            if name == "moment":
                self._history.append((self._version, part))
            elif self._parts.get(name, (0, None))[1] != part:
                self._parts[name] = self._version, part
        self._changed.set()
        self._changed = asyncio.Event()

    def expect_subscriber(self, timeout_s: float) -> None:
        """Make `wait_for_subscriber` wait until a tab asks for the events, or until `timeout_s` from now."""
        self._subscribed.clear()
        self._subscriber_deadline_s = time.monotonic() + timeout_s

    async def wait_for_subscriber(self) -> None:
        while not self._subscribed.is_set() and (remaining_s := self._subscriber_deadline_s - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._subscribed.wait(), remaining_s)

    async def stream_events(self) -> AsyncIterator[str]:
        """Yield the server-sent events for one tab. The first contains the whole page."""
        self._subscribed.set()
        sent_version, has_ended = 0, False
        while not has_ended:
            if sent_version == self._version:
                await self._changed.wait()
            update = {name: part for name, (version, part) in self._parts.items() if version > sent_version}
            update["moments"] = [moment for version, moment in self._history if version > sent_version]
            sent_version, has_ended = self._version, self.has_ended
            yield f"retry: {RECONNECT_MS}\ndata: {json.dumps(update, separators=(',', ':'))}\n\n"


def build_app(content: PageContent) -> Starlette:
    async def get_document(_: Request) -> FileResponse:
        content.expect_subscriber(PAGE_LOAD_TIMEOUT_S)
        return FileResponse(STATIC_DIRECTORY / "index.html")

    return Starlette(
        routes=[
            Route("/", get_document),
            Route("/events", lambda _: StreamingResponse(content.stream_events(), media_type="text/event-stream")),
            Mount("/uplot", StaticFiles(packages=[("uplot", "static")])),
            Mount("/", StaticFiles(directory=STATIC_DIRECTORY)),
        ],
        # Prevent DNS rebinding, in which another site reads the page by resolving its own host name to 127.0.0.1.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])],
    )


async def serve(listener: socket.socket, min_uptime_s: float) -> None:
    content = PageContent()
    config = uvicorn.Config(
        build_app(content),
        ws="none",
        lifespan="off",
        log_level="critical",
        headers=HEADERS,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    server = uvicorn.Server(config)
    server_task = asyncio.create_task(server.serve([listener]))
    content.expect_subscriber(min_uptime_s)
    while (line := await asyncio.to_thread(sys.stdin.readline)).endswith("\n"):
        content.apply_update(json.loads(line))
    if not content.has_ended:
        content.apply_update(CRASH_UPDATE)
    await content.wait_for_subscriber()
    server.should_exit = True
    await server_task


def main() -> None:
    port = int(sys.argv[1])
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        print(os.strerror(error.errno or 0))
        return
    print(f"http://{HOST}:{listener.getsockname()[1]}/", flush=True)
    if hasattr(os, "nice"):
        os.nice(5)
    asyncio.run(serve(listener, MIN_UPTIME_S if port else 0))


if __name__ == "__main__":
    main()
