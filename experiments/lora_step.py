"""Time one step of LoRA training, and report the most device memory that it takes.

    python -m experiments.lora_step --model 35b.gguf --out results/lora

A step is the forward pass on random tokens, the backward pass and an Adam update of the adapters. The exit status is 1
if the loss is not finite or does not fall, or if the peak is not under --most_gb.
"""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from flax import nnx
from jax import Array
from jax.example_libraries import optimizers

from strata_jax import load_model
from strata_jax.model import Model
from strata_jax.runners import runner
from strata_jax.runners.command_line import Command
from strata_jax.runtime.programs import COMPILER_OPTIONS

TARGETS = ["mixer.*_proj*", "ffn.*_proj"]
_GB = 1e9
_LEARNING_RATE = 1e-4


# The frozen weights are an argument and never a result, so they are neither compiled in nor copied.
def training_step(model: Model) -> tuple[Any, Any, Any]:
    """The jitted `step(state, frozen, number, ids) -> state, loss`, and its first two arguments."""
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]
    start, update, adapters_in = optimizers.adam(_LEARNING_RATE)

    def loss_of(adapters: nnx.State, frozen: nnx.State, ids: Array) -> Array:
        logprobs = jax.nn.log_softmax(nnx.merge(graph, adapters, frozen)(ids[:, :-1]))
        return -jnp.take_along_axis(logprobs, ids[:, 1:, None], -1).mean()

    def step(state: Any, frozen: nnx.State, number: Any, ids: Array) -> tuple[Any, Array]:
        loss, gradients = jax.value_and_grad(loss_of)(adapters_in(state), frozen, ids)
        return update(number, gradients, state), loss

    return jax.jit(step, compiler_options=COMPILER_OPTIONS), start(adapters), frozen


def main(_: Sequence[str]) -> bool:
    given, out = flags.FLAGS, runner.make_folder(flags.FLAGS.out)
    began = time.perf_counter()
    model = load_model(given.model, compilation_cache="off")
    adapted = model.add_lora(given.targets, rank=given.rank)
    step, state, frozen = training_step(model)
    ids = np.random.default_rng(0).integers(model.config.vocab, size=(1, given.tokens + 1), dtype=np.int32)
    print(f"loaded in {time.perf_counter() - began:.1f} s", flush=True)

    losses, seconds = [], []
    for number in range(given.steps):
        began = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, frozen, np.int32(number), ids))
        seconds.append(time.perf_counter() - began)
        losses.append(float(loss))
        print(f"step {number}: {seconds[-1]:.2f} s, loss {losses[-1]:.4f}", flush=True)

    (device,) = loss.devices()
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    figures = {
        "tokens": given.tokens,
        "adapted_matrices": len(adapted),
        "rank": given.rank,
        "weights_gb": round(sum(leaf.nbytes for leaf in jax.tree.leaves(frozen)) / _GB, 2),
        "peak_gb": None if peak is None else round(peak / _GB, 2),  # a CPU does not tell
        "first_step_seconds": round(seconds[0], 2),
        "steady_step_seconds": round(statistics.median(seconds[1:]), 3),
        "losses": losses,
    }
    runner.write_json(out / "lora_step.json", figures)
    runner.publish(out, f"On {device.device_kind}:", runner.markdown_table(["figure", "value"], figures.items()))
    learns = all(map(math.isfinite, losses)) and losses[-1] < losses[0]
    return learns and (peak is None or peak < given.most_gb * _GB)


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF (any shard), a Hugging Face folder or a hub id.")
    flags.DEFINE_string("out", None, "A folder for the results.")
    flags.DEFINE_integer("tokens", 1024, "In the one sequence of a step.", lower_bound=1)
    flags.DEFINE_integer("steps", 4, "The first one compiles.", lower_bound=2)
    flags.DEFINE_integer("rank", 16, "Of each adapter.")
    flags.DEFINE_list("targets", TARGETS, "The matrices to adapt, as `add_lora` takes them.")
    flags.DEFINE_float("most_gb", 40, "Fail unless the peak is under this.")
    Command(__doc__, main, required=("model", "out")).run_as_script()
