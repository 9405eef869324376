"""Writes golden.json: transformers' ids for the texts and chats that the tests use.

Run it with a Python that has transformers, which the project does not depend on.
"""

import json
from pathlib import Path

import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_PATTERN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_PATTERN

HERE = Path(__file__).parent
SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = [
    "Hello, world! It's 2024 and they'RE 3.14159 m apart.",
    "def f(x):\r\n\treturn   x  12\n\n\n   ",
    "नमस्ते दुनिया, สวัสดีครับ, cafe\u0301 café",
    "👩‍👩‍👧 你好 \u00a0x²",
    "<|im_start|>a <|im_end|> b<|end_of_text|>\n<|im_",
]
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "\n Is 1 < 2? é <"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<b>°C</b>", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Köln", "days": [1, 2]}}}
TALK = [SYSTEM, QUESTION, {"role": "assistant", "content": "<think>Hm.</think> Yes."}, QUESTION]
TOOL_USE = [
    SYSTEM,
    QUESTION,
    {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain"},
]


def chats(tokenizer, *cases):
    return [{"arguments": case, "ids": ids_of(tokenizer, **case)} for case in cases]


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def main():
    # AutoTokenizer would swap in GPT-2's split rule, and lose the step in which SmolLM2's file cuts out digits.
    smollm, granite = map(transformers.PreTrainedTokenizerFast.from_pretrained, (SMOLLM, GRANITE))
    golden = {
        "transformers": transformers.__version__,
        "patterns": {"qwen2": QWEN2_PATTERN, "qwen35": QWEN35_PATTERN, "llama-bpe": TikTokenConverter().pattern},
        "smollm texts": {text: smollm.encode(text) for text in TEXTS},
        "granite texts": {text: granite.encode(text) for text in TEXTS},
        "smollm chats": chats(smollm, {"messages": [QUESTION]}, {"messages": TALK}),
        "granite chats": chats(granite, {"messages": TALK, "tools": TOOLS, "controls": {"length": "short"}}),
    }
    smollm.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    smollm.chat_template = (HERE / "tagged.jinja").read_text()
    cases = {"messages": TALK, "enable_thinking": False}, {"messages": TOOL_USE, "tools": TOOLS}
    golden["tagged chats"] = chats(smollm, *cases)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in golden.items())
    (HERE / "golden.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
