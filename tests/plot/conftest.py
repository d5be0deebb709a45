import os
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

# Software WebGL, for machines without a GPU. Playwright itself turns off background traffic.
# On a busy machine the watchdog would treat slow rendering as a hang, and kill the process.
CHROMIUM_FLAGS = ["--enable-unsafe-swiftshader", "--disable-quic", "--disable-gpu-watchdog"]


@pytest.fixture
def ax():
    """Axes that must render, without an error after the test."""
    figure = Figure()
    yield figure.add_subplot()
    figure.draw_without_rendering()


@pytest.fixture(scope="module")
def browser():
    """Chromium, from PATH or as Playwright installs it. CI makes its absence a failure."""
    report_missing = pytest.fail if os.environ.get("LOWDIM_REQUIRE_BROWSER") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        report_missing("The browser tests need Playwright: pip install playwright")
    with sync_playwright() as playwright:
        path_executables = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
        executable = next(filter(None, path_executables), playwright.chromium.executable_path)
        if not Path(executable).exists():
            report_missing(
                "The browser tests need chromium on PATH, or `playwright install chromium`."
            )
        chromium = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        yield chromium
        chromium.close()
