"""What the engine's tests share. Every new shape costs a compilation, so they keep to one."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from strata_jax import Engine
from tests.checkpoint.files import SMALL

GOLDEN = Path(__file__).parents[1] / "golden"
PRESETS = ["tiny-qwen4exp", "tiny-qwen35moe", "tiny-qwen35"]
CONTEXT, CHUNK = 240, 32
SHAPE = {"max_context": CONTEXT, "prefill": CHUNK, "kv": "f32", "batch": 8}
HAS_GPU = jax.default_backend() != "cpu"
SECOND = "gpu:0" if HAS_GPU else "cpu:1"  # with one card, a later stage shares it
SPLIT = {"layer_split": 2, "split_device": SECOND}
EVERYTHING = {"suffix_draft": 0, "batch_mtp": True, "expert_cache": 16, "ngram_table": "disk", "reuse": True}
PLAIN = {"spec": 1, "suffix_draft": 0}
GREEDY = {"ignore_eos": True}
SAMPLED = {"ignore_eos": True, "temperature": 1.0, "seed": 7}
NARROW = SMALL | {"vocab": 1024, "experts": 16, "used": 4, "ffn": 64, "index_heads": 8}
NARROW |= dict.fromkeys(["embd", "out", "qkv", "gate", "o", "shared"], "Q8_0")  # the preset's need rows of 256


def narrow_flash(tiny_model):
    """It has every kind of state, and half the preset's cost a step. On a GPU the kernels need the preset's sizes."""
    return tiny_model("tiny-qwen4exp") if HAS_GPU else tiny_model("tiny-qwen4exp", **NARROW)


def load(model, **options):
    """Without reuse unless asked, so that no test depends on those before it."""
    return Engine.load(model, **SHAPE | {"reuse": False} | options)


def scheduler_of(engine):
    return engine._loop.scheduler


def runner_of(engine):
    return engine._loop.runner


def caches_of(engine):
    return runner_of(engine).memory.state.caches


def forget_conversations(engine):
    eventually(lambda: engine._loop._thread is None)
    scheduler_of(engine).forget_all()


def _launch_in_a_thread(queue):
    """A CPU runs a program with callbacks in the thread that launches it, so the host could queue nothing meanwhile."""
    stream, launches = ThreadPoolExecutor(1), []

    def send(program, real=queue._send):
        launches.append(stream.submit(real, program))
        if program.executor.steps_per_launch == 1:
            wait()

    def wait(real=queue._wait_for_launches):
        while launches:
            launches.pop(0).result()
        real()

    queue._send, queue._is_idle, queue._wait_for_launches = send, lambda: all(each.done() for each in launches), wait
    queue._flush = lambda: time.sleep(1e-3)  # or the host would spin on the core that compiles and runs the loop


def as_on_a_gpu(engine, *, fused):
    """Queue steps ahead, through the mailboxes, and with `fused` run them in one loop."""
    runner = runner_of(engine)
    runner.steps.queues_ahead, runner.steps.fuses = True, fused
    if fused and not HAS_GPU:
        _launch_in_a_thread(runner.steps._queue)
    return engine


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


@contextlib.contextmanager
def watching_compilations():
    events = []

    def note(event, _, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def stop_at(reply, index):
    """A stop string that token `index` completes."""
    stop = "".join(reply.pieces[index - 1 : index + 1])
    assert reply.pieces[index] and reply.text.index(stop) == len("".join(reply.pieces[: index - 1]))
    return stop


def random_ids(count, seed=0, vocab=1000):
    return np.random.default_rng(seed).integers(vocab, size=count).tolist()


def bits(result):
    """A reply's tokens, log-probabilities and alternatives. Equal floats that are finite have equal bits."""
    assert np.isfinite(result.logprobs).all()
    return result.tokens, result.logprobs, result.top_logprobs


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_varied(result):
    """A constant stream would be equal to itself under any fault."""
    assert len(set(result.tokens)) > len(result.tokens) // 4
    assert len(set(result.logprobs)) > 0.9 * len(result.tokens)


def steering(engine, strength=3.0):
    """A hook. It also takes a mean over all that it is given, which would mix rows if it were given several."""
    vector = strength * np.random.default_rng(0).normal(size=engine.config.width).astype(np.float32)
    return {"layers.1.residual": lambda x: x - x.mean() + vector}


def oracle(prompt, reply):
    """A drafter that is always right."""
    return lambda history: (prompt + reply)[len(history) :]


PROMPT = random_ids(75)  # past the 32 tokens that sparse attention reads, and over two chunks
