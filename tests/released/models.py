"""The two test models. They have one shape and are loaded alike, so that each program compiles once."""

import contextlib
import itertools
import json

import gguf
import numpy as np

LAYERS, EXPERTS, USED, VOCAB = 2, 16, 2, 320
SIZES = {"layers": LAYERS, "experts": EXPERTS, "used": USED, "vocab": VOCAB}
SIZES |= {"width": 64, "ffn": 32, "heads": 2, "kv_heads": 1, "head": 32, "rope": 16, "state": 16}

CONTEXT, SLOTS, CACHE = 304, 2, 24
LOAD = {"max_context": CONTEXT, "prefill": 32, "kv": "f32", "batch": SLOTS, "expert_cache": CACHE, "suffix_draft": 0}
LOAD_FLAGS = [f"--{name}={value}" for name, value in LOAD.items()]

PROMPT = [1, 2, 3, 4]
CHAT = [{"role": "user", "content": "Hi"}]
# Every filter and penalty is on but too weak to matter, so that strengthening one compiles nothing new.
SAMPLED = {
    "temperature": 1.0,
    "top_k": VOCAB - 1,
    "top_p": 0.9999,
    "min_p": 1e-9,
    "presence_penalty": 1e-6,
    "frequency_penalty": 1e-6,
    "repetition_penalty": 1.000001,
    "seed": 1,
}
FILTERS_THAT_LEAVE_ONE = {"top_k": 1, "top_p": 1e-6, "min_p": 1.0}
PENALTIES_THAT_FORBID_REPEATS = {"presence_penalty": 100, "frequency_penalty": 100, "repetition_penalty": 100}

REASONING, CONTENT = "Let me look.", "On it."
JSON_CALL = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': {'days': 3}})}</tool_call>"
TAGGED_CALL = "<tool_call>\n<function=weather>\n<parameter=days>\n5\n</parameter>\n</function>\n</tool_call>"
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"days": {"type": "integer"}}}},
}
TEMPLATE = (
    "{% for tool in tools or [] %}tool {{ tool.function.name }}\n{% endfor %}"
    "{% if reasoning_effort %}effort {{ reasoning_effort }}\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}</think>{% endif %}"
)


@contextlib.contextmanager
def edited_copy(source, path):
    """Gives a float32 GGUF's metadata and tensors, and writes them to `path` as the block leaves them."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()}
    arrays = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    yield values, arrays
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        writer.add_key_value(key, value, *fields[key].types)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def follow_script(values, arrays):
    """Makes a model answer any chat with REASONING, unless thinking is off, then CONTENT and both calls."""
    phrases, tokens = [REASONING, CONTENT, JSON_CALL, TAGGED_CALL], values["tokenizer.ggml.tokens"]
    last_words = slice(tokens.index("<|endoftext|>") - len(phrases), tokens.index("<|endoftext|>"))
    tokens[last_words] = phrases
    values["tokenizer.ggml.token_type"][last_words] = [int(gguf.TokenType.USER_DEFINED)] * len(phrases)
    del values["tokenizer.ggml.merges"][-len(phrases) :]
    values["tokenizer.chat_template"] = TEMPLATE

    # A token's embedding drowns the layers along an axis of its own, which the next token's output row reads.
    script = [ord("\n"), *map(tokens.index, [REASONING, "</think>", CONTENT, JSON_CALL, TAGGED_CALL, "<|im_end|>"])]
    for axis, (token, following) in zip(np.eye(SIZES["width"]), itertools.pairwise(script), strict=False):
        arrays["token_embd.weight"][token] = 1000 * axis
        arrays["output.weight"][following] = 10 * axis
