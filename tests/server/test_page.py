"""The page at /, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.models import CALLS, CONTENT, REASONING
from tests.server.support import eventually, gated, scheduler_of, serving

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_behind_a_key(browser, scripted_engine):
    with serving(scripted_engine, api_key="sesame") as site, browser.new_page() as page:
        home, fetched, faults = f"http://127.0.0.1:{site.port}/", [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(home)
        for key, complaint in (("wrong", "not the server's API key"), ("sesame", "")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
            expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.locator("#plan")).to_contain_text("cpu:0")

        ask(page, "<b>hello</b>")
        expect(page.locator("#speed")).to_contain_text("tok/s")
        expect(page.locator("#send")).to_be_visible()
        assert page.locator(".content").text_content() == CONTENT + CALLS
        assert page.locator("#chat tool_call, #chat b").count() == 0
        assert page.locator("details:not([open])").text_content() == "Reasoning" + REASONING
        accepted = int(page.locator("#acceptance").text_content().split()[0])
        assert 0 < page.locator("#chat mark").count() <= accepted

        with gated(scripted_engine):
            ask(page, "again")
            eventually(lambda: scheduler_of(scripted_engine).requests)
            page.get_by_role("button", name="Stop").click()
            eventually(lambda: scheduler_of(scripted_engine).requests[0].cancelled)
        expect(page.locator("#chat")).to_contain_text("Stopped.")

        ask(page, "1" * 1000)
        expect(page.get_by_role("alert")).to_contain_text("maximum context length")
        expect(page.get_by_label("Message")).to_have_value("1" * 1000)

        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert (faults, [url for url in fetched if not url.startswith(home)]) == ([], [])
