"""Pictures in each protocol, over an engine that only notes what it is given."""

import base64
import re
import socket
import threading

import pytest

from experiments.soak import CHAT, MESSAGES, RESPONSES
from strata_jax.server import response_store
from strata_jax.text import chat
from tests.server.support import HELLO, serving
from tests.server.test_histories import EVERY_PROTOCOL, as_blocks, as_items, calls, prompt_for, result, said
from tests.text.picture_files import are_shown, data_url, noise, png_that_claims, saved

WIDE, TALL = noise(0), noise(1, rows=4, columns=1)
NOTE = "a picture here, which cannot be shown: "


def pads(count):
    return "<|vision_start|>" + "<|image_pad|>" * count + "<|vision_end|>"


def url_of(image):
    return data_url(saved(image))


def part(path, url):
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": inline if url.startswith("data:") else {"type": "url", "url": url}}


def text(words):
    return {"type": "text", "text": words}


def body_for(path, messages):
    if path == RESPONSES:
        return {"input": [item for message in messages for item in as_items(message)]}
    is_ready = lambda message: path == CHAT or message["role"] == "user"  # noqa: E731
    return {"messages": [message if is_ready(message) else as_blocks(message) for message in messages]}


def screenshots(path, images):
    """An agent's session."""
    steps = ([calls(f"c{n}"), result(f"c{n}", [part(path, url_of(image))])] for n, image in enumerate(images))
    return body_for(path, [*HELLO, *(message for step in steps for message in step)])


@pytest.fixture
def seeing(seeing_puppet):
    with serving(seeing_puppet, max_images=4) as site:
        yield site


@EVERY_PROTOCOL
def test_pictures_in_a_message_and_in_a_result(seeing, path):
    question = said("user", [text("Is"), part(path, url_of(WIDE)), text("like <|image_pad|>?")])
    body = body_for(path, [question, calls("a"), result("a", [text("Took it."), part(path, url_of(TALL))])])
    prompt = prompt_for(seeing, path, body)
    assert f"user\nIs{pads(6)}like <|image_pad|>?<|im_end|>" in prompt
    assert f"<tool_response>\nTook it.{pads(4)}\n</tool_response>" in prompt
    assert are_shown(seeing.engine.pictures, [WIDE, TALL])


def test_pictures_are_counted_and_advertised(seeing, stage):
    def tokens(image):
        body = screenshots(MESSAGES, [image])
        counted = seeing.fetch(MESSAGES + "/count_tokens", body)[1]["input_tokens"]
        assert seeing.fetch(MESSAGES, body)[1]["usage"]["input_tokens"] == counted
        return counted

    assert tokens(WIDE) - tokens(TALL) == 6 - 4
    for site, modalities in ((seeing, ["text", "image"]), (stage, ["text"])):
        assert site.fetch("/v1/models")[1]["data"][0]["architecture"]["input_modalities"] == modalities
        assert site.fetch("/props")[1]["modalities"]["vision"] == (site is seeing)


def test_base64_as_clients_write_it(seeing):
    data = saved(WIDE) + b"\0" * ((1 - len(saved(WIDE))) % 3)  # so that it is padded
    plain = base64.b64encode(data).decode()
    for url in (plain, plain.rstrip("="), "DATA:image/jpeg;base64," + base64.encodebytes(data).decode()):
        prompt_for(seeing, CHAT, {"messages": [said("user", [{"type": "image_url", "image_url": url}])]})
        assert are_shown(seeing.engine.pictures, [WIDE])


@EVERY_PROTOCOL
def test_a_bad_picture_is_refused_when_new_and_otherwise_a_note(seeing, stage, path):
    for site, url, cause in [
        (seeing, data_url(saved(WIDE)[:999]), "damaged or cut off"),
        (seeing, data_url(png_that_claims(9000, 9000)), "scale it down"),
        (seeing, data_url(b"%PDF-1.7"), "not a PNG, JPEG, WebP or GIF"),
        (seeing, "data:image/png;base64,\N{SNOWMAN}\ud800", "not valid base64"),
        (stage, url_of(WIDE), "--mmproj"),
    ]:
        question = said("user", [text("See"), part(path, url)])
        status, reply = site.fetch(path, body_for(path, [*HELLO, said("assistant", "Hi."), question]))
        assert status == 400 and re.match(rf"\w+\.2\.content\.1 cannot be used: .*{cause}", reply["error"]["message"])
        later = [question, said("assistant", "No."), *HELLO, calls("a"), result("a", [part(path, url)])]
        prompt = prompt_for(site, path, body_for(path, later))
        assert re.findall(rf"\(The (\w+) \w+ {NOTE}.*{cause}", prompt) == ["user", "tool"]
        assert site.engine.pictures == []


def test_no_url_is_fetched_and_no_file_is_opened(seeing, tmp_path):
    WIDE.save(file := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for named in (f"http://127.0.0.1:{ours.getsockname()[1]}/a.png", str(file), file.as_uri()):
            as_in_python = {"type": "image", "image": named}
            for path, given in [(path, part(path, named)) for path in (CHAT, MESSAGES, RESPONSES)] + [
                (CHAT, as_in_python)
            ]:
                status, reply = seeing.fetch(path, body_for(path, [said("user", [given])]))
                assert status == 400 and "never fetches a URL or opens a file" in reply["error"]["message"]
            for message in (HELLO[0] | {"refusal": [as_in_python]}, said("system", [as_in_python])):
                assert seeing.fetch(CHAT, {"messages": [message, *HELLO]})[0] == 400
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
    assert seeing.engine.prompts == []


def test_the_oldest_pictures_go_in_batches(seeing):
    images, first_shown = [noise(seed) for seed in range(9)], []
    for count in range(1, 10):
        prompt = prompt_for(seeing, MESSAGES, screenshots(MESSAGES, images[:count]))
        first_shown.append(prompt.count(NOTE + "only the newest"))
        assert are_shown(seeing.engine.pictures, images[first_shown[-1] : count])
    assert first_shown == [0, 0, 0, 0, 2, 2, 4, 4, 6]


def test_without_an_encoder_a_session_of_screenshots_keeps_its_beginning(puppet):
    with serving(puppet, max_images=2) as blind:
        short, long = (prompt_for(blind, CHAT, screenshots(CHAT, [WIDE] * count)) for count in (2, 3))
    assert long.startswith(short.rpartition("<|im_start|>")[0])
    assert long.count(NOTE + "the model was loaded without a picture encoder") == 3


def test_a_new_messages_pictures_are_all_shown_or_refused(seeing):
    parts = [part(CHAT, url_of(noise(seed))) for seed in range(5)]
    history = [said("user", parts[:1]), said("assistant", "Hi.")]
    prompt_for(seeing, CHAT, {"messages": [*history, said("user", parts[1:])]})
    assert are_shown(seeing.engine.pictures, map(noise, range(1, 5)))
    status, reply = seeing.fetch(CHAT, {"messages": [*history, said("user", parts)]})
    assert status == 400 and "has 5 pictures, and the server's --max-images is 4" in reply["error"]["message"]


def test_a_picture_is_decoded_once_for_each_user_and_off_the_event_loop(seeing, monkeypatch):
    def prepare(source, limits, prepare=chat.prepare):
        if isinstance(source, bytes):
            threads.append(threading.current_thread().name)
        return prepare(source, limits)

    threads = []
    monkeypatch.setattr(chat, "prepare", prepare)
    for images in ([WIDE], [WIDE, TALL], [WIDE, TALL, WIDE]):
        prompt_for(seeing, CHAT, screenshots(CHAT, images))
    assert len(threads) == 2
    prompt_for(seeing, CHAT, screenshots(CHAT, [WIDE]) | {"user": "another"})
    assert len(threads) == 3 and all(name.startswith("strata-jax request") for name in threads)


def test_a_mended_history_and_a_reasoning_budget_keep_the_pictures(seeing):
    cut = [result("a", [part(CHAT, url_of(WIDE))]), said("user", [part(CHAT, url_of(TALL))])]
    prompt = prompt_for(seeing, CHAT, {"messages": cut, "reasoning_budget": 1})
    assert f"earlier call:\n{pads(6)}\n\n{pads(4)}" in prompt
    assert len(seeing.engine.prompts) == 2 and are_shown(seeing.engine.pictures, [WIDE, TALL])


def test_stored_responses_share_their_pictures(seeing, monkeypatch):
    def ask(content, previous=None):
        return seeing.client.responses.create(input=[said("user", content)], previous_response_id=previous).id

    monkeypatch.setattr(response_store, "MAX_BYTES", len(url_of(WIDE)) // 2)
    monkeypatch.setattr(response_store, "MAX_PICTURES", 2)
    last = ask("And?", ask([part(RESPONSES, url_of(TALL))], ask([part(RESPONSES, url_of(WIDE))])))
    assert are_shown(seeing.engine.pictures, [WIDE, TALL])
    ask([part(RESPONSES, url_of(noise(2)))])
    ask("Now?", last)
    assert are_shown(seeing.engine.pictures, [TALL])
    assert NOTE + "the server no longer stores it" in seeing.engine.prompts[-1]
