"""Pictures on the page, through the real server to an engine that notes what it is given."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.server.page.support import ask, box, button, texts, wait_for_the_end
from tests.server.support import eventually, serving
from tests.text.picture_files import are_shown, noise, saved

GIVE = """(node, [kind, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    node.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""
COUNT_STORED = """() => new Promise((resolve) => {
    indexedDB.open("strata-jax").onsuccess = ({ target }) => {
        const store = target.result.transaction("pictures").objectStore("pictures");
        store.count().onsuccess = (event) => resolve(event.target.result);
    };
})"""


@pytest.fixture
def page(visit, seeing_puppet):
    with serving(seeing_puppet, max_images=3) as site:
        yield visit(f"http://127.0.0.1:{site.port}/")


def choose(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files])


def give(page, kind, name, image):
    box(page).evaluate(GIVE, [kind, name, list(saved(image))])
    expect(page.locator("#attached").get_by_alt_text(name)).to_be_visible()


def send(page, text):
    box(page).fill(text)
    button(page, "Send").click()
    wait_for_the_end(page)


def test_pictures_are_attached_pasted_and_dropped_and_stay_with_their_chat(page, seeing_puppet):
    images, attached = [noise(seed, 1, 2) for seed in range(4)], page.locator("#attached img")
    choose(page, ("a.png", saved(images[0])), ("notes.png", b"no picture"), ("b.png", saved(images[1])))
    expect(page.locator("#problems")).to_have_text("Not a picture that this browser can read: notes.png.")
    give(page, "paste", "c.png", images[2])
    give(page, "drop", "d.png", images[3])
    send(page, "")
    expect(page.locator("#problems")).to_contain_text("--max-images is 3")
    page.reload()
    expect(attached).to_have_count(4)  # they went back into the box
    button(page, "Remove b.png").click()
    del images[1]
    send(page, "")
    assert are_shown(seeing_puppet.pictures, images)
    expect(attached).to_have_count(0)

    button(page, "Delete a.png").click()
    eventually(lambda: page.evaluate(COUNT_STORED) == 0)
    button(page, "Undo").click()
    eventually(lambda: page.evaluate(COUNT_STORED) == 3)
    page.reload()
    question = page.get_by_role("article", name="You")
    expect(question.get_by_alt_text("d.png")).to_have_js_property("naturalWidth", 64)
    button(question, "Edit").click()
    page.get_by_label("Edited text").fill("Which?")
    button(question, "Send again").click()
    expect(texts(page)).to_have_text(["Which?", "Hi."])
    assert "Which?" in seeing_puppet.prompts[-1] and are_shown(seeing_puppet.pictures, images)


@pytest.mark.slow
def test_a_large_file_is_made_smaller(page, seeing_puppet):
    photo = noise(0, 32, 32).point(lambda level: level // 16 + 200)
    choose(page, ("large.png", saved(photo, compress_level=0)))
    with page.expect_request("**/chat/completions") as request:
        send(page, "What?")
    [picture] = seeing_puppet.pictures
    assert len(request.value.post_data) < 1 << 20
    assert np.abs(picture.pixels.astype(int) - np.asarray(photo)).mean() < 8


def test_a_model_that_cannot_see_says_so(visit, stage):
    page = visit(f"http://127.0.0.1:{stage.port}/")
    expect(page.locator("#model")).to_have_text("scripted")
    expect(page.locator("#attach")).to_be_hidden()
    box(page).evaluate(GIVE, ["paste", "a.png", list(saved(noise(0, 1, 1)))])
    expect(page.locator("#problems")).to_contain_text("takes no pictures")
    ask(page, "hello")
    expect(texts(page)).to_have_text(["hello", "Hi."])
