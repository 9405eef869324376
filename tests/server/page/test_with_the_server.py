"""Replies from a real engine: the key, the figures, Stop, a full context and a server that goes away."""

import re

from playwright.sync_api import expect

from strata_jax import progress
from strata_jax.server import access, while_loading
from strata_jax.server.options import ServerOptions
from tests.server.models import CALLS, CONTENT, CONTEXT, REASONING
from tests.server.page.support import ask, box, button, figure, texts, wait_for_the_end
from tests.server.support import Gate, eventually, serving


def home(site):
    return f"http://127.0.0.1:{site.port}/"


def test_a_chat_behind_a_key(visit, scripted_engine):
    with serving(scripted_engine, api_key="sesame") as site:
        page = visit(home(site))
        key, request = page.get_by_label("API key"), page.locator("#key-form").get_by_role("alert")
        expect(request).to_have_text("Enter the server's API key.")
        expect(key).to_be_focused()
        for wrong in ("wrong", "ключ"):
            with page.expect_response("**/stats") as answer:
                key.fill(wrong)
                key.press("Enter")
            assert answer.value.status == 401
            expect(request).to_have_text("That is not the server's API key.")
        key.fill(" sesame ")
        key.press("Enter")
        expect(box(page)).to_be_focused()
        page.reload()
        expect(page.locator("#pools")).to_contain_text("cpu:0")
        expect(key).to_be_hidden()

        ask(page, "hello")
        wait_for_the_end(page)
        assert page.locator(".reasoning:not([open]) .plain").text_content() == REASONING
        expect(figure(page, "Speed")).to_contain_text("tok/s")
        prompt_tokens = len(scripted_engine.encode([{"role": "user", "content": "hello"}]))
        expect(figure(page, "Prompt reused")).to_contain_text(f" of {prompt_tokens} ")
        expect(figure(page, "Context")).to_contain_text(f" of {CONTEXT} ")
        page.get_by_label("Mark accepted drafts").check()
        assert texts(page).all_text_contents() == ["hello", CONTENT + CALLS]
        assert 0 < page.locator("article mark").count() <= int(figure(page, "Drafts accepted").inner_text().split()[0])

        ask(page, "1" * 1000)
        expect(page.locator("#problems")).to_contain_text(re.compile("no longer fits.*new chat.*--max-context"))
        expect(box(page)).to_have_value("1" * 1000)
        expect(texts(page)).to_have_count(2)
        page.get_by_role("link", name="New chat").click()
        expect(page.locator("#problems")).to_be_empty()

        button(page, "Settings").click()
        button(page, "Forget the key").click()
        expect(request).to_have_text("Enter the server's API key.")


def test_a_prompts_progress_stop_and_a_server_that_is_restarted(visit, scripted_engine, monkeypatch):
    gate, submit = Gate(), scripted_engine.submit

    def submit_and_pause_in_the_prompt(ids, *, on_progress, **options):
        return submit(ids, on_progress=lambda progress: (on_progress(progress), gate()), **options)

    monkeypatch.setattr(scripted_engine, "submit", submit_and_pause_in_the_prompt)
    with serving(scripted_engine) as site:
        page = visit(home(site))
        try:
            ask(page, "7" * 200)
            expect(page.locator(".progress")).to_contain_text(re.compile(r"Reading the prompt: \d+ of 2\d\d tokens"))
            box(page).press("Escape")
            eventually(lambda: "strata_requests_total 499" in site.metrics())  # the server saw it leave
        finally:
            gate.opened.set()
        expect(page.locator(".ending")).to_have_text("Stopped.")

    expect(page.locator("#problems")).to_contain_text("The server does not answer")
    ask(page, "still there?")
    wait_for_the_end(page)
    expect(box(page)).to_have_value("still there?")

    with serving(scripted_engine, port=site.port):
        expect(page.locator("#problems")).to_be_empty()
        box(page).press("Enter")
        expect(texts(page).last).to_contain_text(CONTENT)


def test_the_page_says_that_the_model_is_loading(visit, puppet):
    with access.listen(options := ServerOptions.of(port=0)) as listener, while_loading.answering(listener, options):
        port = listener.getsockname()[1]
        page = visit(f"http://127.0.0.1:{port}/")
        with progress.reading("loading", 10) as advance:
            advance(4)
            expect(page.locator("#problems")).to_contain_text("The server is starting: the model is not ready yet")
            expect(page.locator("#problems")).to_contain_text("(loading, 40%)")
        expect(figure(page, "State")).to_have_text("Loading")
    with serving(puppet, port=port):
        expect(page.locator("#problems")).to_be_empty()
        expect(page.locator("#model")).to_have_text("scripted")
