"""Names, codes and limits that docs/server.md gives, and that no other test reads."""

import pytest

from experiments.soak import CHAT, TEXT
from strata_jax.cli.main import main
from strata_jax.server.running import Server
from tests.server.models import CONTENT, CONTEXT, SHAPE, SHAPE_FLAGS, scripted_model
from tests.server.support import HELLO

GAUGES = ["queue_length", "busy_slots", "slots", "tokens_per_second", "draft_acceptance"]
COUNTERS = ["prompt_tokens", "reused_tokens", "prompt_seconds", "generated_tokens", "decode_seconds", "rounds"]
COUNTERS += [
    "drafts_offered",
    "drafts_accepted",
    "expert_cache_hits",
    "expert_cache_misses",
    "expert_cache_moved_bytes",
    "expert_disk_reads",
    "image_tokens",
]
WITHOUT_EFFECT = {
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "auto",
    "prediction": {"type": "content", "content": "a"},
    "safety_identifier": "a",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
}
SHORT = {"prompt": [1, 2], "max_tokens": 2, "temperature": 0}


def test_the_names_of_the_metrics(site):
    site.fetch(TEXT, SHORT)
    metrics = site.metrics()
    assert metrics.keys() >= {f"strata_{name}" for name in GAUGES} | {f"strata_{name}_total" for name in COUNTERS}
    assert metrics["strata_slots"] == SHAPE["batch"]


def test_openais_fields_that_have_no_effect(site):
    assert site.fetch(TEXT, SHORT | WITHOUT_EFFECT)[1]["choices"] == site.fetch(TEXT, SHORT)[1]["choices"]


@pytest.mark.parametrize(
    ("path", "body", "details"),
    [
        (TEXT, SHORT | {"no_such_parameter": 1}, {"param": "no_such_parameter", "code": "unsupported_parameter"}),
        (TEXT, SHORT | {"temperature": -1}, {"param": "temperature"}),
        ("/v1/models/other", None, {"code": "model_not_found"}),
    ],
)
def test_an_errors_code_and_parameter(site, path, body, details):
    assert site.fetch(path, body)[1]["error"].items() >= details.items()


def test_a_chat_without_a_length_may_fill_the_context(site):
    messages = [{"role": "user", "content": "1" * (CONTEXT - 30)}]
    _, reply = site.fetch(CHAT, {"messages": messages, "ignore_eos": True, "temperature": 0})
    assert reply["usage"]["total_tokens"] == CONTEXT


def test_64_stop_strings_are_taken(scripted):
    [choice] = scripted.chat(HELLO, stop=["never written" * 78] * 63 + ["n i"]).choices
    assert choice.message.content == CONTENT.partition("n i")[0]


def test_the_key_comes_from_the_environment(tiny_model, monkeypatch):
    def start(_, engine, options, *others):
        keys.append(options.api_key)
        raise KeyboardInterrupt

    keys = []
    monkeypatch.setenv("STRATA_API_KEY", "sesame")
    monkeypatch.setattr(Server, "__init__", start)
    main(["serve", f"--model={scripted_model(tiny_model)}", "--port=0", *SHAPE_FLAGS])
    assert "sesame" in keys[0]
