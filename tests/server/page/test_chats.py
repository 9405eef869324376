"""Nothing that was typed or written is lost."""

from playwright.sync_api import expect

from tests.server.page.front import BREAK, DONE, chunk
from tests.server.page.support import ask, box, button, talk, texts, wait_for_the_end


def sent_texts(front):
    return [message["content"] for message in front.asked[-1]["messages"]]


def test_chats_outlive_a_reload_a_new_chat_and_a_slip_of_the_hand(page, front):
    talk(page, front, "first", "one")
    ask(page, "second")
    front.send(chunk({"content": "half of a"}))
    expect(texts(page).last).to_have_text("half of a")
    box(page).fill("not sent yet")
    page.reload()
    front.forget_stream()
    whole = ["first", "one", "second", "half of a"]
    expect(texts(page)).to_have_text(whole)
    expect(box(page)).to_have_value("not sent yet")

    page.get_by_role("link", name="New chat").click()
    expect(box(page)).to_have_value("")
    talk(page, front, "other", "two")
    assert sent_texts(front) == ["other"]
    page.go_back()
    expect(texts(page)).to_have_text(whole)

    button(page, "Delete other").dblclick()  # the next chat moves under the pointer
    expect(page.locator("#chat-list a")).to_have_text(["first"])
    button(page, "Undo").click()
    expect(texts(page)).to_have_text(["other", "two"])
    page.reload()
    expect(page.locator("#chat-list a")).to_have_text(["other", "first"])


def test_editing_and_regenerating_keep_every_version(page, front):
    question, answer = page.get_by_role("article", name="You").first, page.get_by_role("article", name="Model").first
    talk(page, front, "tea?", "yes")
    talk(page, front, "milk?", "no")
    front.reply("maybe")
    button(answer, "Regenerate").dblclick()
    expect(texts(page)).to_have_text(["tea?", "maybe"])
    assert (len(front.asked), sent_texts(front)) == (3, ["tea?"])

    front.reply("never")
    button(question, "Edit").click()
    page.keyboard.press("Control+A")
    page.keyboard.type("coffee?\n")
    expect(texts(page)).to_have_text(["coffee?", "never"])
    button(answer, "Edit").click()
    page.get_by_label("Edited text").fill("always")
    button(answer, "Save").click()
    talk(page, front, "why?", "because")
    assert sent_texts(front) == ["coffee?", "always", "why?"]

    page.reload()
    button(question, "Earlier version").click()
    expect(texts(page)).to_have_text(["tea?", "maybe"])
    button(answer, "Earlier version").click()
    expect(texts(page)).to_have_text(["tea?", "yes", "milk?", "no"])


def test_a_server_that_dies_leaves_the_partial_reply_and_a_message_until_it_is_back(page, front):
    ask(page, "hello")
    front.send(chunk({"content": "As I was"}))
    expect(texts(page).last).to_have_text("As I was")
    front.send(BREAK)
    expect(page.locator(".ending")).to_have_text("The server broke off this reply.")
    expect(page.locator("#problems")).to_contain_text("connection to the server broke")
    front.is_bad_gateway = True
    expect(page.locator("#problems p")).to_contain_text(["such as a proxy (HTTP 502)"])
    button(page, "Regenerate").click()
    wait_for_the_end(page)
    expect(texts(page)).to_have_text(["hello", "As I was"])
    front.is_bad_gateway = False
    expect(page.locator("#problems")).to_be_empty()
    page.reload()
    expect(texts(page)).to_have_text(["hello", "As I was"])


def test_two_tabs_that_write_in_one_chat_both_keep_their_words(page, front):
    talk(page, front, "start", "go")
    other = page.context.new_page()
    other.goto(page.url)
    ask(page, "left")
    expect(texts(other)).to_have_text(["start", "go", "left", ""])
    button(other.get_by_role("article", name="Model").first, "Edit").click()
    other.get_by_label("Edited text").fill("right")
    button(other, "Save").click()
    expect(page.locator("#chat-list a")).to_have_count(2)
    front.send(chunk({"content": "late"}, "stop"), DONE)
    wait_for_the_end(page)
    for tab, wanted in ((page, ["start", "go", "left", "late"]), (other, ["start", "right"])):
        tab.reload()
        expect(texts(tab)).to_have_text(wanted)


def test_a_full_storage_is_named_and_the_chat_is_saved_once_there_is_room(page, front):
    page.evaluate("""() => {
        for (let size = 1 << 23; size; size >>= 1) try { localStorage.setItem(size, "x".repeat(size)) } catch {}
    }""")
    talk(page, front, "hello", "hi")
    expect(page.locator("#problems")).to_contain_text("storage is full")
    page.evaluate("localStorage.clear()")
    box(page).fill("a")
    expect(page.locator("#problems")).to_be_empty()
    page.reload()
    expect(texts(page)).to_have_text(["hello", "hi"])
