"""The real TensorBoard on loopback, with its Concepts tab open in headless Chromium."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def tensorboard(logdir, *flags):
    """Gives the server's address."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logdir)]
    command += ["--host", "127.0.0.1", "--port", "0", "--reload_interval", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r" at (http://\S+)", line) for line in server.stderr)
            yield next(filter(None, addresses))[1]
        finally:
            server.kill()  # It can hang on SIGTERM.


@contextmanager
def chromium(**options):
    """Gives a page."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(**{"viewport": {"width": 1400, "height": 900}} | options)
        browser.close()


def concepts_tab(page, address):
    page.goto(f"{address}#conceptwatch")
    return page.frame_locator("iframe")
