"""What clients of llama.cpp's server look for."""

import json
import re

import pytest

from experiments.soak import CHAT, MESSAGES, RESPONSES, TEXT
from tests.server.models import CHUNK, CONTEXT, SHAPE
from tests.server.support import HELLO, USES_COMPLETIONS, serving

pytestmark = USES_COMPLETIONS

EVERY_ENDPOINT = pytest.mark.parametrize("path", [CHAT, TEXT, MESSAGES, RESPONSES])
RATES = {f"{stage}_{name}" for stage in ("prompt", "predicted") for name in ("n", "ms", "per_token_ms", "per_second")}


def body_for(path, salt):
    text = "1234567890" * 12
    prompt = {TEXT: {"prompt": text}, RESPONSES: {"input": text}}.get(path)
    length = {"max_output_tokens" if path == RESPONSES else "max_tokens": 6}
    asked = {"temperature": 0, "ignore_eos": True, "cache_salt": path + salt}
    return (prompt or {"messages": [{"role": "user", "content": text}]}) | length | asked


@EVERY_ENDPOINT
def test_timings_agree_with_the_usage(site, path):
    cold, warm = (site.fetch(path, body_for(path, "timings"))[1] for _ in range(2))
    total = cold["usage"].get("prompt_tokens") or cold["usage"]["input_tokens"]
    timings = warm["timings"]
    assert timings.keys() == RATES | {"cache_n", "draft_n", "draft_n_accepted"}
    assert (cold["timings"]["cache_n"], cold["timings"]["prompt_n"]) == (0, total)
    assert (timings["cache_n"] > 0, timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]) == (
        True,
        total,
        6,
    )
    assert timings["prompt_per_second"] == pytest.approx(1000 * timings["prompt_n"] / timings["prompt_ms"])


@EVERY_ENDPOINT
def test_progress_and_timings_in_a_stream(site, path):
    asked = {"stream": True, "return_progress": True, "timings_per_token": True}
    text = site.request("POST", path, body_for(path, "progress") | asked).body.decode()
    events = [json.loads(each) for each in re.findall(r"^data: (\{.*)", text, re.MULTILINE)]
    progress = [each["prompt_progress"] for each in events if "prompt_progress" in each]
    read = [each["processed"] for each in progress]
    assert progress[0].keys() == {"total", "cache", "processed", "time_ms"}
    assert read == sorted(read) and len(set(read)) > 2 and read[-1] > progress[-1]["total"] - CHUNK
    counts = [each["timings"]["predicted_n"] for each in events if "timings" in each]
    assert counts == sorted(counts) and len(set(counts)) > 2 and counts[-1] == 6


def test_only_a_streams_end_has_timings_by_default(site):
    chunks = list(site.chat(stream=True))
    assert [hasattr(chunk, "timings") for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_a_grammar_in_gbnf(site):
    asked = {"grammar": 'root ::= ("yes" | "no") " " [0-9]{3}', "seed": 1}
    chat = site.chat(HELLO, temperature=1, extra=asked | {"enable_thinking": False}).choices[0].message.content
    for text in (chat, site.complete("a", temperature=1, extra=asked).choices[0].text):
        assert re.fullmatch(r"(yes|no) [0-9]{3}", text)


def test_props(scripted_engine):
    with serving(scripted_engine, {"top_k": 7}) as site:
        status, props = site.fetch("/props")
    settings = props["default_generation_settings"]
    assert (status, settings["n_ctx"], settings["params"]["top_k"]) == (200, CONTEXT, 7)
    assert (props["total_slots"], props["eos_token"]) == (SHAPE["batch"], "<|im_end|>")
    assert "<function=" in props["chat_template"]
