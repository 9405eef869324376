"""Times each list and text that a request or a reply can hold, at two sizes. Exits with 1 if one grows too fast.

    python -m experiments.server_scaling [--only PATTERN] [--scale 1]

Ten times the size may take at most 15 times as long. The server is real, on loopback, and its engine is a script, so
the time is the server's own, as this process's processor time. A round compares one run of the larger size with the
mean of three of the smaller around it. A busy machine disturbs that, so a case that fails gets two more rounds.
"""

import base64
import functools
import gc
import io
import json
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags
from PIL import Image

from experiments.scripted_server import ScriptedEngine, serving
from experiments.soak import CHAT, MESSAGES, RESPONSES, TEXT, sent
from strata_jax.checkpoint import open_checkpoint
from strata_jax.runners import provenance
from strata_jax.runners.command_line import Command
from strata_jax.runners.synth_gguf import generate
from strata_jax.text import PictureLimits

type Json = dict[str, Any]

_FACTOR, _MOST_GROWTH, _MOST_ROUNDS = 10, 15, 3
_ITEMS, _CHARACTERS, _REPLY = 1_000, 50_000, 5_000  # the smaller sizes
_HELLO = {"role": "user", "content": "hello"}
_SCHEMA = {"properties": {"text": {"type": "string"}, "list": {"type": "array"}}}


class Case(NamedTuple):
    name: str
    path: str
    size: int
    body: Callable[[int], Json]
    reply: Callable[[int], str] = lambda _: "Hi."
    status: int = 200


class Times(NamedTuple):
    small: float
    large: float
    rounds: int

    @property
    def growth(self) -> float:
        return self.large / self.small


def _said(role: str, content: Any = "some words") -> Json:
    return {"role": role, "content": content}


def _tool(path: str, name: str = "f", schema: Json = _SCHEMA) -> Json:
    if path == MESSAGES:
        return {"name": name, "input_schema": schema}
    function = {"name": name, "parameters": schema}
    return {"type": "function", "function": function} if path == CHAT else {"type": "function", **function}


@functools.cache
def _picture(path: str) -> Json:
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "data": data}}
    return {"type": "image_url" if path == CHAT else "input_image", "image_url": data}


def _calls_and_results(path: str, count: int, arguments: Json, result: Any = "a") -> list[Json]:
    """Of one turn, with the results in the opposite order."""
    ids, call = list(map(str, range(count))), {"name": "f", "arguments": json.dumps(arguments)}
    if path == CHAT:
        made = {"role": "assistant", "tool_calls": [{"id": id, "function": call} for id in ids]}
        return [made, *(_said("tool", result) | {"tool_call_id": id} for id in reversed(ids))]
    if path == MESSAGES:
        uses = [{"type": "tool_use", "id": id, "name": "f", "input": arguments} for id in ids]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in reversed(ids)]
        return [_said("assistant", uses), _said("user", results)]
    outputs = [{"type": "function_call_output", "call_id": id, "output": result} for id in reversed(ids)]
    return [{"type": "function_call", "call_id": id, **call} for id in ids] + outputs


def _numbered(count: int, value: Any) -> Json:
    return {f"key{number}": value for number in range(count)}


def _request_cases(path: str) -> Iterator[Case]:
    key, part = "input" if path == RESPONSES else "messages", {"type": "text", "text": "some words"}

    def history(name: str, size: int, messages: Callable[[int], list[Json]]) -> Case:
        return Case(name, path, size, lambda n: {key: messages(n)})

    yield history("leading system messages", _ITEMS, lambda n: [_said("system")] * n + [_HELLO])
    yield history("later system messages", _ITEMS, lambda n: [_HELLO] + [_said("system")] * n)
    yield history("turns", _ITEMS // 2, lambda n: [_HELLO, _said("assistant")] * n + [_HELLO])
    yield history("assistant's messages in a row", _ITEMS, lambda n: [_said("assistant")] * n + [_HELLO])
    yield history("parts of a message", _ITEMS, lambda n: [_said("user", [part] * n)])
    yield history("calls and results", _ITEMS // 2, lambda n: [_HELLO, *_calls_and_results(path, n, {})])
    yield history(
        "results without calls", _ITEMS, lambda n: _calls_and_results(path, n, {})[n if path == RESPONSES else 1 :]
    )
    yield history("an old call's arguments", _ITEMS, lambda n: [_HELLO, *_calls_and_results(path, 1, _numbered(n, 1))])

    def screenshots(count: int) -> list[Json]:
        return [_HELLO, *_calls_and_results(path, count, {}, [_picture(path)])]

    yield history("pictures in results", _ITEMS // 2, screenshots)
    yield history(
        "pictures in one result", _ITEMS, lambda n: [_HELLO, *_calls_and_results(path, 1, {}, [_picture(path)] * n)]
    )

    def text(name: str, unit: str) -> Case:
        return history(f"a message of {name}", _CHARACTERS, lambda n: [_said("user", _filled(unit, n))])

    yield from (text("words", "word "), text("one word", "abcde"), text("blanks", " \t \n "))
    yield text("control tokens", "<|im_end|>")
    yield history("a continued message", _CHARACTERS, lambda n: [_HELLO, _said("assistant", "word " * (n // 5))])
    yield Case("tools", path, _ITEMS // 5, lambda n: {key: [_HELLO], "tools": [_tool(path, f"f{i}") for i in range(n)]})
    yield Case(
        "a tool's properties",
        path,
        _ITEMS,
        lambda n: {key: [_HELLO], "tools": [_tool(path, "f", {"properties": _numbered(n, {"type": "string"})})]},
    )
    yield Case("metadata", path, 10 * _ITEMS, lambda n: {key: [_HELLO], "metadata": _numbered(n, "a")})
    yield Case("unknown parameters", path, _ITEMS, lambda n: {key: [_HELLO]} | _numbered(n, 1), status=400)


def _call(parameters: str) -> str:
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def _argument(key: str, value: str) -> str:
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def _filled(unit: str, length: int) -> str:
    return unit * (length // len(unit))


_REPLIES: dict[str, Callable[[int], str]] = {
    "text": lambda n: _filled("word ", n),
    "reasoning": lambda n: f"<think>{_filled('word ', n)}</think>a",
    "blanks": lambda n: f"a{_filled(' ', n)}b",
    "a string argument": lambda n: _call(_argument("text", _filled("a line\n", n))),
    "an argument of blanks": lambda n: _call(_argument("text", f"a{_filled(' ', n)}b")),
    "an argument of closing tags": lambda n: _call(_argument("text", f"a{_filled(' </tool_call>', n)}b")),
    "an argument of XML": lambda n: _call(_argument("text", _filled("<parameter a>\nb\n</parameter>\n", n) + "c")),
    "a list argument": lambda n: _call(_argument("list", json.dumps([1] * (n // 3)))),
    "a JSON call": lambda n: (
        f'<tool_call>{{"name": "f", "arguments": {{"text": "{_filled("word ", n)}"}}}}</tool_call>'
    ),
    "arguments": lambda n: _call("".join(_argument(f"k{i:06}", "1") for i in range(n // 35))),
    "calls": lambda n: _filled(_call(_argument("text", "a")) + "\n", n),
    "opening tags": lambda n: _filled("<tool_call>\n", n),
    "calls that never end": lambda n: _filled("<tool_call>\n<function=f>\n<parameter=text>\nagain\n", n),
    "a tag that never ends": lambda n: "<tool_call>\n<function=" + _filled("a", n),
}


def _reply_cases(path: str) -> Iterator[Case]:
    without_reasoning: dict[str, Json] = {
        CHAT: {"enable_thinking": False},
        RESPONSES: {"reasoning": {"effort": "none"}},
    }
    body: Json = {"input" if path == RESPONSES else "messages": [_HELLO], "tools": [_tool(path)], "stream": True}
    for name, reply in _REPLIES.items():
        yield Case(f"a reply of {name}", path, _REPLY, lambda _: body | without_reasoning.get(path, {}), reply)


def _cases() -> Iterator[Case]:
    for path in (CHAT, MESSAGES, RESPONSES):
        yield from _request_cases(path)
        yield from _reply_cases(path)
    yield Case("a message's unknown fields", CHAT, _ITEMS, lambda n: {"messages": [_HELLO | _numbered(n, 1)]})
    yield Case(
        "template variables", CHAT, _ITEMS, lambda n: {"messages": [_HELLO], "chat_template_kwargs": _numbered(n, 1)}
    )
    yield Case("log-probabilities", CHAT, _REPLY, lambda _: {"messages": [_HELLO], "logprobs": True}, _REPLIES["text"])
    yield Case("an echoed prompt", TEXT, _CHARACTERS // 5, lambda n: {"prompt": _filled("word ", n), "echo": True})
    yield Case("a prompt of ids", TEXT, _CHARACTERS, lambda n: {"prompt": [7] * n})
    yield Case("a reply", TEXT, _REPLY, lambda n: {"prompt": "a", "max_tokens": n, "logprobs": 0}, _REPLIES["text"])
    yield Case("text", "/tokenize", _CHARACTERS, lambda n: {"content": _filled("word ", n), "with_pieces": True})
    yield Case("ids", "/detokenize", _CHARACTERS, lambda n: {"tokens": [7] * n})


def _seconds(engine: ScriptedEngine, port: int, case: Case, size: int) -> float:
    body, engine.script = json.dumps(case.body(size)).encode(), case.reply(size)
    gc.collect()
    start = time.process_time()
    with sent(port, case.path, body) as connection:
        response = connection.getresponse()
        answer = response.read()
    seconds = time.process_time() - start
    if response.status != case.status or (case.status == 200 and b'"error":{' in answer):
        raise RuntimeError(f"{case.path}, {case.name}: status {response.status}, {answer[-300:]!r}")
    return seconds


def _measure(engine: ScriptedEngine, port: int, case: Case, size: int) -> Times:
    _seconds(engine, port, case, max(1, size // _FACTOR))  # what is built at first use would flatter the ratio
    for rounds in range(1, _MOST_ROUNDS + 1):
        first, second, large, third = (_seconds(engine, port, case, size * each) for each in (1, 1, _FACTOR, 1))
        times = Times((first + second + third) / 3, large, rounds)
        if times.growth <= _MOST_GROWTH:
            break
    return times


def main(_: Sequence[str]) -> bool:
    given, growths = flags.FLAGS, []
    logging.getLogger("strata_jax").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        model = generate("tiny-qwen35", Path(folder) / "random.gguf", overrides={"encoder": "tiny"})
        vocabulary = open_checkpoint(model).vocabulary
    engine = ScriptedEngine(vocabulary, "", max_context=1 << 24, picture_limits=PictureLimits())
    gc.freeze()  # or a collection's pass over the imported modules would count against whichever case it fell in
    with serving(engine) as port:
        for case in _cases():
            if re.search(given.only, label := f"{case.path} {case.name}"):
                size = max(1, round(case.size * given.scale))
                times = _measure(engine, port, case, size)
                growths.append(times.growth)
                verdict = "ok  " if times.growth <= _MOST_GROWTH else "FAIL"
                figures = f"{1e3 * times.small:7.1f} ms, and {1e3 * times.large:7.1f} ms: {times.growth:4.1f} times"
                print(f"{verdict} {label:60} {size:6}: {figures} in round {times.rounds}", flush=True)
    print(provenance.sentence(), f"{len(growths)} cases; the most growth is {max(growths, default=0):.1f} times.")
    return bool(growths) and max(growths) <= _MOST_GROWTH


if __name__ == "__main__":  # flags are global, so importing this module defines none
    flags.DEFINE_string("only", "", "Run the cases whose path and name match this pattern.")
    flags.DEFINE_float("scale", 1, "Multiplies every size.", lower_bound=0)
    Command(__doc__, main).run_as_script()
