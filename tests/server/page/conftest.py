"""The page at /, in headless Chromium."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.server.page.front import Front

BROWSERS = ["chromium-headless-shell", "chromium", "google-chrome"]  # the first opens a tab soonest
CHROMIUM = next(filter(None, map(shutil.which, BROWSERS)), None)
# The page asks for the server's state once a second, and several tests wait for that.
QUICKER_POLLS = "const every = setInterval; window.setInterval = (action, ms) => every(action, ms / 5);"


@pytest.fixture(scope="package")  # Playwright's event loop must not outlive these tests
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # it has its own malloc
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, env=environment, args=["--disable-gpu"])


@pytest.fixture(scope="package")
def desktop(browser):
    """One window for all tests, since opening it takes longer than many of them."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.new_page()  # a blank tab keeps it open
    return context


@pytest.fixture
def visit(browser, desktop):
    """visit(url, **device): a tab with empty storage. It must raise no error, and ask nothing of another site."""
    faults = []

    def keep_to(url, request):
        if not request.url.startswith(url):
            faults.append(request.url)

    def close_tabs():
        for tab in desktop.pages[1:]:
            tab.close()

    def visit(url, **device):
        context = stack.enter_context(browser.new_context(**device)) if device else desktop
        context.set_default_timeout(120_000)
        for event, listener in {
            "request": lambda request: keep_to(url, request),
            "weberror": lambda error: faults.append(error.error),
            "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        }.items():
            context.on(event, listener)
            stack.callback(context.remove_listener, event, listener)
        stack.callback(close_tabs)
        page = context.new_page()
        page.add_init_script(QUICKER_POLLS)
        everything = {"origin": url.removesuffix("/"), "storageTypes": "all"}  # an earlier server may have had the port
        context.new_cdp_session(page).send("Storage.clearDataForOrigin", everything)
        page.goto(url)
        return page

    with contextlib.ExitStack() as stack:
        yield visit
    assert faults == []


@pytest.fixture
def front(scripted):
    front = Front(scripted.port)
    yield front
    front.stop()


@pytest.fixture
def page(front, visit):
    return visit(front.url)
