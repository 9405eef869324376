"""The keywords and flags of 0.1.0, from docs/flags.md."""

from typing import Any, NamedTuple


class Option(NamedTuple):
    default: Any  # None if there is none, or if it depends on the model or the machine
    example: Any


def switch(default=False):
    return Option(default, example=True)


LOADING = {
    "quantize": Option("none", example="q8_0"),
    "max_context": Option(None, example=1024),
    "kv": Option("bf16", example="int8"),
    "prefill": Option("auto", example=64),
    "kernels": Option("auto", example="reference"),
    "compilation_cache": Option("auto", example="off"),
    "mtp": Option(None, example="none"),
    "mtp_joint_norm": switch(),
    "draft_vocab": Option(None, example="ids.txt"),
    "draft_head_type": Option(None, example="q4_0"),
    "spec": Option(4, example=2),
    "spec_min_p": Option(0.0, example=0.5),
    "suffix_draft": Option(3, example=0),
    "draft_chain_batch": switch(default=True),
    "draft_prefill_parallel": switch(),
    "cpu_devices": Option(None, example=3),
    "main_device": Option(None, example="cpu:0"),
    "draft_device": Option(None, example=1),
    "auto_roles": switch(),
    "layer_split": Option(None, example="16,32"),
    "split_device": Option(None, example="1,2"),
    "expert_cache": Option("auto", example=80),
    "expert_profile": Option(None, example="experts.json"),
    "vram_limit": Option(None, example="12GiB"),
    "ngram_table": Option("auto", example="disk"),
    "batch": Option(1, example=8),
    "batch_mtp": switch(),
    "reuse": switch(default=True),
    "reuse_memory": Option("2048MiB", example="500MB"),
}
SAMPLING_OF_A_SERVER = {
    "temperature": Option(0.0, example=0.7),
    "top_k": Option(0, example=20),
    "top_p": Option(1.0, example=0.9),
    "min_p": Option(0.0, example=0.05),
    "presence_penalty": Option(0.0, example=1.5),
    "frequency_penalty": Option(0.0, example=0.5),
    "repetition_penalty": Option(1.0, example=1.1),
}
SAMPLING = SAMPLING_OF_A_SERVER | {
    "seed": Option(0, example=7),
    "stop": Option(None, example="END"),
    "ignore_eos": switch(),
}
REPORTING = {
    "logprobs": Option(0, example=5),
    "record": switch(),
    "time_drafts": switch(),
    "json_schema": Option(None, example='{"type": "object"}'),
}
GENERATING = SAMPLING | REPORTING | {"max_new_tokens": Option(256, example=8), "drafter": Option(None, example=list)}

RUNNING = {
    "model": Option(None, example="absent.gguf"),
    "thinking": switch(),
    "save_expert_profile": Option(None, example="experts.json"),
    "quiet": switch(),
}
PROMPTS = {
    "prompt": Option(None, example="Hello"),
    "prompt_file": Option(None, example="ids.txt"),
    "prompt_ids": Option(None, example="1,2,3"),
    "prompt_ids_file": Option(None, example="ids.txt"),
}
COMMANDS = {
    "generate": {
        **RUNNING,
        **PROMPTS,
        **SAMPLING,
        **REPORTING,
        **LOADING,
        "max_new": Option(256, example=8),
        "raw": switch(),
        "system": Option(None, example="Be brief."),
        "json": switch(),
        "profile": Option(None, example="trace"),
    },
    "chat": {
        **RUNNING,
        **SAMPLING,
        **LOADING,
        "max_new": Option(None, example=8),
        "system": Option(None, example="Be brief."),
    },
    "serve": {
        **RUNNING,
        **{name: option._replace(default=None) for name, option in SAMPLING_OF_A_SERVER.items()},
        **LOADING,
        "max_new": Option(None, example=8),
        "host": Option("127.0.0.1", example="127.0.0.1"),
        "port": Option(8080, example=0),
        "api_key": Option(None, example="sesame"),
        "allow_no_api_key": switch(),
        "model_name": Option(None, example="tiny"),
        "max_body": Option("16MiB", example=1000000),
        "max_queue": Option(64, example=2),
        "shutdown_seconds": Option(5, example=1),
    },
    "inspect": {**LOADING, "model": RUNNING["model"], "plan": switch(), "json": switch()},
    "devices": {"cpu_devices": LOADING["cpu_devices"], "json": switch()},
}
ALIASES = {"max_new": "max_new_tokens", "batch": "slots"}

RESULT_FIELDS = {
    "tokens": list,
    "text": str,
    "pieces": list,
    "from_draft": list,
    "finish_reason": str,
    "logprobs": list,
    "top_logprobs": list,
    "prompt_tokens": int,
    "reused_tokens": int,
    "rounds": int,
    "host_waits": int,
    "drafts_offered": int,
    "drafts_accepted": int,
    "offered_by_position": list,
    "accepted_by_position": list,
    "expert_slots": int,
    "expert_hits": int,
    "expert_misses": int,
    "expert_bytes_moved": int,
    "prompt_seconds": float,
    "decode_seconds": float,
    "draft_seconds": float,
    "tokens_per_second": float,
    "record": list,
    "experts": object,
}
ROUND_FIELDS = {"drafts", "probabilities", "accepted", "seconds", "experts"}


def defaults(options):
    return {name: option.default for name, option in options.items()}
