"""What programs read from the commands: the keys of their JSON, and the version."""

import importlib.metadata
import json

from tests.server.models import SHAPE_FLAGS

SIZE_KEYS = {"tensors", "parameters", "bytes", "types"}
MODEL_KEYS = {"name", "architecture", "layers", "config", "parts", "end_ids", "chat_template", "sampling", "draft"}
DRAFT_KEYS = {"source", "sparse", "head_rows", "head_type", "head_bytes"}
PLAN_KEYS = {"stages", "draft_device", "arithmetic", "max_context", "chunk", "ngram_table", "expert_slots"}
DEVICE_KEYS = {"name", "platform", "index", "kind", "compute_capability", "free_bytes", "total_bytes", "kernels"}
RESULT_KEYS = {
    *("pieces", "from_draft", "logprobs", "prompt_tokens", "reused_tokens", "expert_bytes_moved", "experts"),
    *("offered_by_position", "accepted_by_position", "prompt_seconds", "decode_seconds", "tokens_per_second"),
}


def test_inspect(run, model):
    report = json.loads(run("inspect", "--model", model, "--json", "--plan").out)
    assert report.keys() >= MODEL_KEYS | SIZE_KEYS
    assert report["draft"].keys() >= DRAFT_KEYS | SIZE_KEYS
    assert report["parts"].keys() >= {"embedding", "output head", "routed experts", "dense"}
    assert report["parts"]["dense"].keys() >= SIZE_KEYS
    assert report["plan"].keys() >= PLAN_KEYS
    assert report["plan"]["experts_on_disk"] == 0
    assert report["plan"]["uses"][0].keys() >= {"place", "role", "what", "bytes"}


def test_devices(run):
    assert json.loads(run("devices", "--json").out)["devices"][0].keys() >= DEVICE_KEYS


def test_generate_with_a_record_and_alternatives(run, model):
    words = ["--prompt-ids=1,2", "--max-new=3", "--ignore-eos", "--json", "--record", "--logprobs=2"]
    reply = json.loads(run("generate", "--model", model, *SHAPE_FLAGS, *words).out)
    assert reply.keys() >= RESULT_KEYS
    assert reply["record"][0].keys() >= {"drafts", "probabilities", "accepted", "seconds", "experts"}
    assert [len(row) for row in reply["top_logprobs"]] == [2] * 3


def test_the_installed_program_and_its_version(run):
    [script] = importlib.metadata.entry_points(group="console_scripts", name="strata-jax")
    assert callable(script.load())
    assert importlib.metadata.version("strata-jax") in run("--version").out
