"""A headless Chromium that can reach nothing but 127.0.0.1."""

import os
import shutil
from contextlib import contextmanager

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def find_executable(program):
    """Return the path of `program`. Without an explicit path, Selenium would download it."""
    path = shutil.which(program)
    assert path, f"{program} is not installed"
    return path


@contextmanager
def open_chromium(width=1440, height=900):
    """Yield a WebDriver whose viewport is `width` by `height` pixels."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = find_executable("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*CHROMIUM_FLAGS, *["--no-sandbox"] * is_root):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(find_executable("chromedriver"))) as browser:
        viewport = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
        yield browser
