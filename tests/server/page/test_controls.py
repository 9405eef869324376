"""The box, its buttons, the figures and a phone's screen."""

import time

import pytest
from playwright.sync_api import expect

from tests.server.models import CONTEXT
from tests.server.page.front import DONE, chunk
from tests.server.page.support import ask, box, button, figure, talk, texts, wait_for_the_end


def test_blanks_double_clicks_and_focus(page, front):
    ask(page, " \n ")
    expect(button(page, "Send")).to_be_disabled()
    one_line = box(page).bounding_box()["height"]
    box(page).fill("a\nb\nc\nd")
    box(page).blur()
    box(page).click()
    page.keyboard.press("Control+End")
    page.keyboard.press("Shift+Enter")
    assert box(page).bounding_box()["height"] > 1.5 * one_line

    button(page, "Send").dblclick(delay=30)
    front.send(chunk({"content": "going on"}))
    expect(texts(page).last).to_have_text("going on")
    expect(box(page)).to_be_focused()
    page.keyboard.type("next")
    button(page, "Stop").dblclick(delay=30)
    expect(page.locator(".ending")).to_have_text("Stopped.")
    expect(box(page)).to_be_focused()
    expect(box(page)).to_have_value("next")
    assert [each["messages"] for each in front.asked] == [[{"role": "user", "content": "a\nb\nc\nd\n"}]]


def test_the_figures_are_those_of_the_reply_that_is_shown(page, front):
    def timings(speed):
        return {"predicted_per_second": speed, "prompt_ms": 1, "prompt_n": 30, "cache_n": 10}

    ask(page, "hello")
    expect(page.locator(".progress")).to_have_text("Waiting for the server")
    time.sleep(1)  # in the queue
    front.send(chunk(prompt_progress={"total": 4000, "cache": 0, "processed": 1000, "time_ms": 1}))
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    front.send(chunk({"content": "hi"}, "length", timings=timings(50)))
    front.send({"choices": [], "usage": {"total_tokens": CONTEXT}}, DONE)
    expect(page.locator(".ending")).to_contain_text("context is full. Start a new chat")
    expect(figure(page, "Speed")).to_have_text("50.0 tok/s")
    expect(figure(page, "Prompt reused")).to_have_text("10 of 40 (25%)")
    assert figure(page, "First token").inner_text().endswith(" s")  # and not the server's 1 ms

    ask(page, "again")
    expect(figure(page, "Speed")).to_have_text("–")
    front.send(chunk({"content": "ho"}, timings=timings(7)))
    expect(texts(page).last).to_have_text("ho")
    button(page, "Stop").click()
    wait_for_the_end(page)
    expect(figure(page, "Speed")).to_have_text("7.0 tok/s")

    sizes = {"expert_bytes": 4 << 30, "kv_bytes": 2 << 30, "idle_kv_bytes": 1 << 30, "free_bytes": 1 << 30}
    front.stats = {"pools": [{"device": "gpu:0", **sizes}], "expert_disk_reads": 1200}
    expect(page.locator(".legend dd")).to_have_text(["4.0 GiB", "2.0 GiB", "1.0 GiB", "1.0 GiB"])
    widths = page.eval_on_selector_all(".bar span", "all => all.map(each => each.offsetWidth)")
    assert [width / sum(widths) for width in widths] == pytest.approx([1 / 2, 1 / 4, 1 / 8, 1 / 8], abs=0.01)
    expect(figure(page, "Experts read from disk")).to_have_text("1,200")


def test_settings_by_keyboard(page, front):
    button(page, "Settings").press("Enter")
    expect(page.get_by_label("Most tokens")).to_have_attribute("placeholder", "The server's: until the context is full")
    for typed in ("Be brief.", "0", "9", "Off", ""):  # the last passes over Cancel
        page.keyboard.type(typed)
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.reload()
    talk(page, front, "hello", "hi")
    [asked] = front.asked
    assert asked["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (asked["temperature"], asked["max_tokens"], asked["enable_thinking"]) == (0, 9, False)


def test_a_phone(visit, front):
    page = visit(front.url, viewport={"width": 320, "height": 568}, has_touch=True, is_mobile=True)
    wide = "w" * 300
    front.reply(f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|b|\n|-|-|\n|1|2|\n\n" + "line\n" * 30 + "\nThe end.")
    ask(page, wide)
    expect(box(page)).to_have_value(wide + "\n")  # a phone's keyboard has no Shift+Enter
    button(page, "Send").tap()
    wait_for_the_end(page)
    for shown in (page.get_by_text("The end."), box(page), button(page, "Send"), button(page, "Monitor")):
        expect(shown).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.documentElement.scrollWidth, scroller.scrollWidth]") == [320, 320]

    button(page, "Monitor").tap()
    expect(page.locator("#pools")).to_be_in_viewport(ratio=1)
    page.touchscreen.tap(10, 300)
    button(page, "Chats").tap()
    page.get_by_role("link", name="New chat").tap()
    expect(page.get_by_role("navigation")).to_be_hidden()
    expect(texts(page)).to_have_count(0)
