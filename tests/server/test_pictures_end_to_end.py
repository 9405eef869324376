"""Pictures from the official clients and the command line to a real engine, with a random model and encoder."""

import contextlib
import io
import json

import pytest

from experiments.soak import CHAT, RESPONSES
from strata_jax import Engine
from strata_jax.cli.main import main
from tests.server.models import SHAPE, SHAPE_FLAGS, seeing_model
from tests.server.support import HELLO, anthropic_client, serving
from tests.server.test_histories import EVERY_PROTOCOL, calls, result, said
from tests.server.test_pictures import body_for, part, text, url_of
from tests.text.picture_files import noise

pytestmark = pytest.mark.slow

TOKENS = 72
FIRST, OTHER = noise(0, 8, 9), noise(1, 8, 9)


@pytest.fixture(scope="module")
def site(tiny_model):
    with Engine.load(seeing_model(tiny_model), **SHAPE) as engine, serving(engine, {"temperature": 0}) as site:
        yield site


def tokens_of_prompt(site, path, messages):
    """All of them, and the reused ones."""
    body = body_for(path, messages) | {"model": "any", "extra_body": {"cache_salt": path}}
    if path == CHAT:
        usage = site.client.chat.completions.create(**body, max_tokens=2).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    if path == RESPONSES:
        usage = site.client.responses.create(**body, max_output_tokens=2).usage
        return usage.input_tokens, usage.input_tokens_details.cached_tokens
    with anthropic_client(site.port) as client:
        usage = client.messages.create(**body, max_tokens=2).usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


@EVERY_PROTOCOL
def test_a_tools_picture_is_reused_by_the_next_turn_and_never_taken_for_another(site, path):
    def session(image):
        return [
            *HELLO,
            calls("a"),
            result("a", [part(path, url_of(image)), text("That is the whole screen, as it is now.")]),
        ]

    without, _ = tokens_of_prompt(
        site, path, [*HELLO, calls("a"), result("a", "That is the whole screen, as it is now.")]
    )
    before_result, _ = tokens_of_prompt(site, path, [*HELLO, calls("a"), result("a", "")])
    total, _ = tokens_of_prompt(site, path, session(FIRST))
    assert total == without + TOKENS + 2
    next_turn = [calls("b"), result("b", "Done.")]
    assert tokens_of_prompt(site, path, session(FIRST) + next_turn)[1] > before_result + TOKENS
    assert tokens_of_prompt(site, path, session(OTHER) + next_turn)[1] < before_result


def test_the_server_gives_what_python_gives(site):
    def logprobs(image):
        reply = site.chat([said("user", [part(CHAT, url_of(image)), text("What?")])], max_tokens=4, logprobs=True)
        return [token.logprob for token in reply.choices[0].logprobs.content]

    in_python = site.engine.chat([said("user", [{"type": "image", "image": FIRST}, text("What?")])], max_new_tokens=4)
    counted = site.metrics()["strata_image_tokens_total"]
    assert logprobs(FIRST) == in_python.logprobs != logprobs(OTHER)
    assert site.metrics()["strata_image_tokens_total"] == counted + 2 * TOKENS


@pytest.fixture
def run(site, tiny_model, tmp_path, monkeypatch, capsys):
    """run(command, *flags, typed=): the status and both outputs, over the engine that is loaded already."""
    monkeypatch.setattr(Engine, "load", lambda *_, **__: contextlib.nullcontext(site.engine))
    monkeypatch.chdir(tmp_path)
    FIRST.save("first one.png")
    OTHER.save("other.webp", lossless=True)

    def run(command, *flags, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = main([command, f"--model={seeing_model(tiny_model)}", *SHAPE_FLAGS, "--max-new=4", *flags])
        return status, *capsys.readouterr()

    return run


def test_generate_and_chat_take_pictures(site, run):
    question = said("user", [*({"type": "image", "image": image} for image in (FIRST, OTHER)), text("What?")])
    expected = site.engine.chat([question], max_new_tokens=4)
    reply = json.loads(run("generate", "--image=first one.png", "--image=other.webp", "--prompt=What?", "--json")[1])
    assert (reply["logprobs"], reply["image_tokens"]) == (expected.logprobs, 2 * TOKENS)

    for typed in ("first one.png", "'first one.png' ", r"first\ one.png"):
        lines = f"/image other.webp\n/reset\n/image {typed}\n/image other.webp\nWhat?\n/retry\n/image other.webp\n"
        status, _, notes = run("chat", typed=lines)
        assert status == 0 and notes.count(f"[{expected.prompt_tokens} prompt tokens") == 2
        assert "the last /image was not sent" in notes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--image=absent.png"], "'absent.png': No such file"),
        (["--image=other.webp", "--mmproj=none"], "cannot see, as it was loaded with --mmproj none"),
        (["--image=other.webp", "--raw"], "need the chat template"),
    ],
)
def test_generate_refuses_a_picture_before_loading(run, monkeypatch, flags, cause):
    monkeypatch.setattr(Engine, "load", None)
    status, _, error = run("generate", "--prompt=What?", *flags)
    assert status == 2 and cause in error
