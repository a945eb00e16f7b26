"""Headless Chromium, from the system's packages."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.server import PATIENCE

NAMES = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "The page's tests need Chromium. Install it, or set CHROMIUM to its path."
    expect.set_options(timeout=PATIENCE * 1000 / 6)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def visiting(browser, url, **settings):
    """Checks on leaving that no script failed, nothing broke the policy, and no other server was asked."""
    with browser.new_context(**settings) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(url)
        yield page
        assert not problems
