"""Models of one shape, shared with the command line's tests so that they compile once."""

import itertools
from pathlib import Path

import numpy as np

from tests.checkpoint.files import SMALL, load_gguf, save_gguf

CONTEXT, CHUNK, CACHE = 496, 32, 24
SHAPE = {"max_context": CONTEXT, "prefill": CHUNK, "kv": "f32", "batch": 4, "expert_cache": CACHE}
SHAPE_FLAGS = [f"--{name}={value}" for name, value in SHAPE.items()]

REASONING, CONTENT = "Let me look.", "On it \N{GRINNING FACE}"
_WEATHER = (
    "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n"
)
_PIECES = ["Let me", " look.", "\n\n", "On it ", _WEATHER, "\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"]
CALLS = f"<tool_call>{_WEATHER}</tool_call>{_PIECES[-1]}"

ARGUMENTS, ANSWER = {"city": "Oslo", "days": 3}, "It will rain."
_CALL_IN_PIECES = [
    "\n<function=weather>\n<parameter=city>\nOs",
    "lo\n</parameter>\n<parameter=days>\n3",
    "\n</parameter>\n</function>\n",
]
_AFTER_A_RESULT = "<think>\n\n</think>\n\nSo: "


def _edited(tiny_model, name, edit, **more):
    source = tiny_model("tiny-qwen35moe", f32=True, **SMALL | {"vocab": 1024, "experts": 16, "ffn": 32}, **more)
    path = source.with_name(f"{name}.gguf")
    if not path.exists():
        metadata, arrays = load_gguf(source)
        metadata["tokenizer.chat_template"] = (Path(__file__).parents[1] / "text" / "tagged.jinja").read_text()
        edit(metadata, arrays)
        save_gguf(path, metadata, arrays)
        if "encoder" in more:
            path.with_name(f"mmproj-{path.name}").hardlink_to(source.with_name(f"mmproj-{source.name}"))
    return path


def random_model(tiny_model):
    """Random weights and a template in Qwen's format."""
    return _edited(tiny_model, "random", lambda *_: None)


def seeing_model(tiny_model):
    """Likewise, with a random picture encoder beside it."""
    return _edited(tiny_model, "seeing", lambda *_: None, encoder="tiny")


def scripted_model(tiny_model):
    """Answers any chat with REASONING, unless thinking is off, then CONTENT and CALLS."""
    return _edited(tiny_model, "scripted", _script)


def agent_model(tiny_model):
    """Calls weather with ARGUMENTS, after REASONING unless thinking is off. It answers a tool's result with ANSWER."""
    return _edited(tiny_model, "agent", _agent_script)


def _agent_script(metadata, arrays):
    """A script sees only the last token, so the template ends differently after a tool's result."""
    _add_tokens(metadata, [REASONING, "\n\n", *_CALL_IN_PIECES, _AFTER_A_RESULT, ANSWER])
    opening = "{% if add_generation_prompt %}"
    after_a_result = (
        "{% if messages[-1].role == 'tool' %}<|im_start|>assistant\n"
        + _AFTER_A_RESULT
        + "{% elif add_generation_prompt %}"
    )
    metadata["tokenizer.chat_template"] = metadata["tokenizer.chat_template"].replace(opening, after_a_result)
    call = [b"\n", REASONING, "</think>", "\n\n", "<tool_call>", *_CALL_IN_PIECES, "</tool_call>", "<|im_end|>"]
    _follow(metadata, arrays, call, [_AFTER_A_RESULT, ANSWER, "<|endoftext|>"])


def _script(metadata, arrays):
    _add_tokens(metadata, _PIECES)
    script = [b"\n", *_PIECES[:2], "</think>", *_PIECES[2:4], *map(bytes, zip(CONTENT[-1].encode()))]
    _follow(metadata, arrays, [*script, "<tool_call>", _WEATHER, "</tool_call>", _PIECES[-1], "<|im_end|>"])


def _add_tokens(metadata, pieces):
    tokens, types = (list(metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    end = tokens.index("<|endoftext|>")
    tokens[end - len(pieces) : end], types[end - len(pieces) : end] = pieces, [4] * len(pieces)
    metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"] = tokens, types
    metadata["tokenizer.ggml.merges"] = metadata["tokenizer.ggml.merges"][: -len(pieces)]


def _follow(metadata, arrays, *scripts):
    """Each token of a script gets an embedding that drowns the layers, and that the next one's output row seeks.

    The draft head passes the embedding on, so its drafts are right.
    """
    tokens = metadata["tokenizer.ggml.tokens"]
    ids = [[each[0] if isinstance(each, bytes) else tokens.index(each) for each in script] for script in scripts]
    embedding, output = (np.array(arrays[f"{name}.weight"]) for name in ("token_embd", "output"))
    axes = np.eye(embedding.shape[1], dtype=np.float32)
    for axis, (current, following) in zip(axes, itertools.chain(*map(itertools.pairwise, ids)), strict=False):
        embedding[current], output[following] = 1000 * axis, 10 * axis
    arrays["token_embd.weight"], arrays["output.weight"] = embedding, output
    [join] = [name for name in arrays if name.endswith("nextn.eh_proj.weight")]
    arrays[join] = np.hstack([100 * axes, 0 * axes])
