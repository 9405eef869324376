"""The page at /, in headless Chromium."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.server.page.front import Front
from tests.server.support import serving

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")  # Playwright's event loop must not outlive these tests
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # it has its own malloc
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, env=environment)


@pytest.fixture
def visit(browser):
    """visit(url, **options): a page in a new profile. It must raise no error, and ask nothing of another site."""
    faults = []

    def keep_to(url, request):
        if not request.url.startswith(url):
            faults.append(request.url)

    def visit(url, **options):
        context = stack.enter_context(browser.new_context(**options))
        context.set_default_timeout(120_000)
        context.on("request", lambda request: keep_to(url, request))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page = context.new_page()
        page.goto(url)
        return page

    with contextlib.ExitStack() as stack:
        yield visit
    assert faults == []


@pytest.fixture
def front(scripted_engine):
    with serving(scripted_engine) as site:
        front = Front(site.port)
        yield front
        front.stop()


@pytest.fixture
def page(front, visit):
    return visit(front.url, permissions=["clipboard-read", "clipboard-write"])
