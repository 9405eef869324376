"""Would it pay to read experts from disk a layer ahead while decoding? A replay of a model's real routing.

    python -m experiments.read_ahead --model ibm-granite/granite-3.1-1b-a400m-instruct --out DIR

The guess is the next layer's router, applied to this layer's input. The card holds a sixth of the experts and RAM 60%,
as one ideal LRU cache. The times are derived, from one disk that reads an expert at a time. Writes DIR/report.md.
"""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags
from tqdm.auto import tqdm

from strata_jax import Engine, StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.runners import runner, texts

_SHARE_HELD = 1 / 6 + 0.6


class Routing(NamedTuple):
    """Both are int[tokens, layers, experts of a token], the likeliest first."""

    used: np.ndarray
    guessed: np.ndarray  # from the layer before; the first layer's mean nothing


class Costs(NamedTuple):
    """Of one token."""

    reads: float
    guessed_reads: float
    right_guesses: float  # of those
    milliseconds: float


def replay(routing: Routing, slots: int, guesses: int, *, layer_ms: float, read_ms: float) -> Costs:
    """The first half of the tokens only fills the cache."""
    tokens, layers, _ = routing.used.shape
    arrival_of: collections.OrderedDict[tuple[int, int], float] = collections.OrderedDict()  # the oldest use first
    counts: collections.Counter[str] = collections.Counter()
    now = disk_is_free = began = 0.0

    def read_missing(layer: int, experts: Sequence[int]) -> list[int]:
        nonlocal disk_is_free
        missing = [expert for expert in experts if (layer, expert) not in arrival_of]
        for expert in missing:
            arrival_of[layer, expert] = disk_is_free = max(now, disk_is_free) + read_ms
        counts["reads"] += len(missing)
        return missing

    for token, layer in itertools.product(range(tokens), range(layers)):
        if (token, layer) == (tokens // 2, 0):
            counts.clear()
            began = now
        used = routing.used[token, layer].tolist()
        read_missing(layer, used)
        if layer + 1 < layers:
            ahead = read_missing(layer + 1, routing.guessed[token, layer + 1, :guesses].tolist())
            counts.update(guessed=len(ahead), right=len(set(ahead) & set(routing.used[token, layer + 1].tolist())))
        now = max(now, *(arrival_of[layer, expert] for expert in used)) + layer_ms
        for expert in used:
            arrival_of.move_to_end((layer, expert))
        while len(arrival_of) > slots:
            arrival_of.popitem(last=False)
    totals = counts["reads"], counts["guessed"], counts["right"], now - began
    return Costs(*(each / (tokens - tokens // 2) for each in totals))


def record_routing(engine: Engine, routers: Sequence[np.ndarray], max_new: int) -> Routing:
    assert engine.config.moe is not None
    points, used, guessed = [f"layers.{layer}.ffn.input" for layer in range(len(routers))], [], []
    for chat in tqdm(texts.chats(None), "answering", disable=None):
        result = engine.chat(chat, max_new_tokens=max_new, record=True, capture=points)
        assert result.experts is not None
        inputs = [result.captured[point][-len(result.experts) :] for point in points]
        logits = np.stack([inputs[layer - 1] @ router.T for layer, router in enumerate(routers)], 1)
        used.append(result.experts)
        guessed.append(np.argsort(-logits)[..., : engine.config.moe.used])
    return Routing(np.concatenate(used), np.concatenate(guessed))


def work(model: str, load: runner.Load, out: Path, *, max_new: int, layer_ms: float, read_ms: float) -> None:
    checkpoint = open_checkpoint(model)
    moe, layers = checkpoint.config.moe, checkpoint.config.layers
    if moe is None:
        raise StrataError(f"{checkpoint.name} has no experts")
    routers = [checkpoint.tensors[f"blk.{layer}.ffn_gate_inp"].values() for layer in range(layers)]
    with Engine.load(model, **{"spec": 1, "suffix_draft": 0} | load) as engine:
        routing, setup = record_routing(engine, routers, max_new), runner.describe_setup(engine)
    slots, rows = round(_SHARE_HELD * layers * moe.experts), []
    for guesses in sorted({0, moe.used // 4, moe.used // 2, moe.used}):
        costs = replay(routing, slots, guesses, layer_ms=layer_ms, read_ms=read_ms)
        rows.append([guesses, *(f"{each:.2f}" for each in costs)])
    runner.publish(
        out,
        f"{setup}. For a token, if a layer takes {layer_ms} ms and a read {read_ms} ms:",
        runner.markdown_table(["guesses a layer", "reads", "of those, ahead", "of those, right", "ms, derived"], rows),
    )


if __name__ == "__main__":
    flags.DEFINE_integer("max_new", 128, "The most tokens in an answer.", lower_bound=1)
    flags.DEFINE_float("layer_ms", 0.2, "A layer's time without reads. Default: Flash-Next's on a 12 GB card.", 0)
    flags.DEFINE_float("read_ms", 0.4, "An expert's time on the disk. Default: 1.38 MB at 3.5 GB/s.", 0)
    runner.run(work)
