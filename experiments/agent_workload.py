"""Replays a generated session of a coding agent, and counts how much of what its requests share is reused.

    python -m experiments.agent_workload --model M --out DIR --max-context 32768 [--turns 30] [--scale 1]

The session has tool loops, two sub-agents, requests for titles and an edited message. It runs twice: with a template
that keeps old reasoning, and with one that drops it. Exits with 1 if either reuses less than 95%.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from strata_jax import Engine
from strata_jax.runners import runner
from strata_jax.text.branch_points import shared_length

TARGET = 0.95

type Message = dict[str, Any]

_TURNS_PER_QUESTION = 5
_WORDS = ["the", "file", "test", "line", "fails", "in", "a", "function", "that", "reads", "and", "returns", "it"]
_TEMPLATE = r"""
{%- set question = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set question.last = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + ('user' if m.role == 'tool' else m.role) + '\n' }}
  {%- if loop.first %}{% for tool in tools or [] %}{{ tool | tojson + '\n' }}{% endfor %}{% endif %}
  {%- if m.role == 'assistant' and (preserve_thinking or loop.index0 > question.last) %}
    {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}
  {%- endif %}
  {{- '<tool_response>\n' + m.content + '\n</tool_response>' if m.role == 'tool' else m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n<think>\n' }}
""".strip()


class Request(NamedTuple):
    kind: str
    messages: list[Message]
    tools: list[Message]


class Reuse(NamedTuple):
    kind: str
    prompt_tokens: int
    shared_tokens: int  # with the earlier prompt that shares most
    reused_tokens: int


def session(turns: int, scale: float, seed: int = 0) -> Iterator[Request]:
    """The replies in its history are generated here too, so no reply of the model is ever reused."""
    rng = random.Random(seed)

    def words(count: int) -> str:
        return " ".join(rng.choices(_WORDS, k=max(1, round(count * scale))))

    def said(role: str, count: int) -> Message:
        return {"role": role, "content": words(count)}

    def tool_turn() -> list[Message]:
        call = {"type": "function", "function": {"name": "run", "arguments": {"command": words(8)}}}
        asked = said("assistant", 10) | {"reasoning_content": words(60), "tool_calls": [call]}
        return [asked, said("tool", rng.randint(50, 400))]

    def sub_agent(system: Message) -> Iterator[Request]:
        messages = [system, said("user", 100)]
        for _ in range(4):
            yield Request("sub-agent", list(messages), tools)
            messages += tool_turn()

    tools = [{"type": "function", "function": {"name": name, "description": words(150)}} for name in ("run", "read")]
    system, for_titles = said("system", 2000), said("system", 100)
    # One sub-agent has the main agent's instructions, and one has its own after the same tools.
    sub_agents = {turns // 3: system, 2 * turns // 3: said("system", 600)}
    messages = [system, said("user", 60)]
    last_question = 1
    for turn in range(1, turns + 1):
        yield Request("main", list(messages), tools)
        if turn in sub_agents:
            yield from sub_agent(sub_agents[turn])
        if turn == turns // 2 + 2:
            messages[last_question:] = [said("user", 60)]
            yield Request("edit", list(messages), tools)
        if turn % _TURNS_PER_QUESTION:
            messages += tool_turn()
        else:
            messages += [said("assistant", 80) | {"reasoning_content": words(60)}, said("user", 60)]
            last_question = len(messages) - 1
            yield Request("title", [for_titles, messages[-1]], [])


def replay(engine: Engine, requests: list[Request], *, keep_reasoning: bool) -> list[Reuse]:
    engine.template = engine.template.with_source(_TEMPLATE)
    prompts = [  # all now, so that a context that is too short is refused at once
        np.array(engine.encode(each.messages, tools=each.tools, preserve_thinking=keep_reasoning)) for each in requests
    ]
    rows = []
    for number, (request, ids) in enumerate(zip(requests, prompts, strict=True)):
        shared = max((shared_length(ids, earlier) for earlier in prompts[:number]), default=0)
        result = engine.generate(ids, max_new_tokens=2, ignore_eos=True)
        rows.append(Reuse(request.kind, len(ids), shared, min(shared, result.reused_tokens)))
    return rows


def reused_share(rows: list[Reuse]) -> float:
    return sum(row.reused_tokens for row in rows) / max(1, sum(row.shared_tokens for row in rows))


def work(model: str, load: runner.Load, out: Path, turns: int, scale: float) -> bool:
    requests = list(session(turns, scale))
    kinds = list(dict.fromkeys(request.kind for request in requests))
    table, shares = [], []
    for name, keep_reasoning in (("keeps reasoning", True), ("drops reasoning", False)):
        with Engine.load(model, **load) as engine:
            rows = replay(engine, requests, keep_reasoning=keep_reasoning)
            setup = runner.describe_setup(engine)
            held = f"{engine.stats().prefix_cache_bytes / 2**20:.0f} MiB"
        shares.append(reused_share(rows))
        by_kind = [reused_share([row for row in rows if row.kind == kind]) for kind in kinds]
        longest = max(row.prompt_tokens for row in rows)
        table.append([name, *(f"{share:.1%}" for share in (shares[-1], *by_kind)), longest, held])
    header = ["Template", "Shared tokens reused", *kinds, "Longest prompt", "Held at the end"]
    runner.publish(out, f"{len(requests)} requests to {setup}", runner.markdown_table(header, table))
    return min(shares) >= TARGET


if __name__ == "__main__":
    flags.DEFINE_integer("turns", 30, "Requests of the main agent.", lower_bound=10)
    flags.DEFINE_float("scale", 1.0, "Multiplies the length of every text.", lower_bound=0.01)
    runner.run(work)
