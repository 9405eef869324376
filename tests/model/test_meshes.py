"""Ids that are split over devices, and over processes, give what one device gives."""

import contextlib
import io
import json
import os
import re
import runpy
import socket
import subprocess
import sys
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from strata_jax import StrataError, load_model
from tests.model.support import GOLDEN, assert_close, golden, next_token_loss, quick_jit

POINT = "layers.0.residual"
TRAINED = GOLDEN / "hf-llama"  # the quickest to compile, which several processes do at every run


def batch_of(name):
    """Two sequences, of which the second is the golden's."""
    ids = golden(f"hf-{name}")["ids"]
    return np.stack([ids[::-1], ids])


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])


def test_each_device_reads_its_own_sequences(mesh):
    """Flash-Next has every kind of layer, and a table that the host reads."""
    with jax.set_mesh(mesh):
        model, ids = load_model(GOLDEN / "hf-qwen4exp"), jax.device_put(batch_of("qwen4exp"), jax.P("data"))
        compiled = jax.jit(lambda model, ids: model(ids, capture=[POINT])).lower(model, ids).compile()
        logits, captured = compiled(model, ids)
    assert_close(np.asarray(logits)[1], golden("hf-qwen4exp")["logits"])
    assert {shard.data.shape[0] for each in (logits, captured[POINT]) for shard in each.addressable_shards} == {1}
    assert not re.search("all-gather|all-reduce|all-to-all", compiled.as_text())


@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data"), jax.P()], ids=str)
def test_a_plain_call_needs_no_mesh_to_be_set(mesh, spec):
    model, ids = load_model(GOLDEN / "hf-qwen3moe"), jax.device_put(batch_of("qwen3moe"), jax.NamedSharding(mesh, spec))
    assert_close(np.asarray(model(ids))[1], golden("hf-qwen3moe")["logits"])
    with pytest.raises(StrataError, match="outside the vocabulary"):
        model(ids + 100)


def test_a_hook_sees_the_whole_batch_and_a_lens_takes_split_rows(mesh):
    model, wanted = load_model(GOLDEN / "hf-qwen3moe"), golden("hf-qwen3moe")["logits"]
    with jax.set_mesh(mesh):
        ids, signs = jax.device_put((batch_of("qwen3moe"), np.float32([-1, 0])[:, None, None]), jax.P("data"))
        logits, captured = model(
            ids, hooks={"layers.1.residual": lambda x: signs * x.sum(0) + x}, capture=["*.residual"]
        )
        lens = model.unembed(captured["layers.1.residual"])
    assert_close(np.asarray(logits), np.stack([-wanted, wanted]))
    assert_close(np.asarray(lens), np.stack([-wanted, wanted]))


def test_gradients_are_summed_over_the_devices(mesh):
    with jax.set_mesh(mesh):
        model = load_model(GOLDEN / "hf-qwen3moe")
        twice = jax.device_put(np.tile(golden("hf-qwen3moe")["ids"], (2, 1)), jax.P("data"))
        gradients = quick_jit(jax.grad(lambda model, ids: next_token_loss(model(ids), ids)))(model, twice)
    wanted = golden("gradients-qwen3moe")["norms"][0]  # of the embedding
    np.testing.assert_allclose(np.linalg.norm(gradients.embedding.tokens.data), wanted, rtol=1e-4)


def recipe():
    page = (GOLDEN.parents[1] / "docs" / "research.md").read_text("utf-8")
    return page.split("## Several devices and hosts")[1].split("```python")[2].split("```")[0]


def write_inputs(folder):
    folder.mkdir()
    (folder / "train.py").write_text(recipe())
    np.save(folder / "batches.npy", np.tile(np.random.default_rng(0).integers(128, size=(2, 4, 12)), (4, 1, 1)))


def train_here(folder):
    """Runs the manual's recipe in this process, on one device. Returns what it prints."""
    write_inputs(folder)
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        mock.patch("sys.argv", ["train.py", str(TRAINED), "no coordinator", "1", "0"]),
        mock.patch("jax.distributed.initialize"),
        mock.patch("jax.device_count", return_value=1),
        jax.set_mesh(None),  # on leaving, this undoes the recipe's
        jax.default_matmul_precision("highest"),  # or a GPU would round more than the other processes' CPUs
    ):
        runpy.run_path("train.py")
    return printed.getvalue()


def train_in_two_processes(folder):
    """Returns what the first prints."""
    write_inputs(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    environment["PYTHONPATH"] += os.pathsep + str(GOLDEN.parents[1])
    environment["no_proxy"] = "127.0.0.1"
    del environment["JAX_NUM_CPU_DEVICES"]  # each process is a host with one device
    command = [sys.executable, "train.py", TRAINED, address, "2"]
    started = [
        subprocess.Popen([*command, number], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
        for number in "01"
    ]
    try:
        printed = [each.communicate(timeout=400)[0] for each in started]
    finally:
        for each in started:
            each.kill()
    assert [each.returncode for each in started] == [0, 0]
    return printed[0]


def losses(printed):
    return [json.loads(line.split()[-1]) for line in printed.splitlines() if line.startswith("loss")]


@pytest.mark.slow
def test_two_processes_train_a_lora_as_one_does(tmp_path):
    alone, together = losses(train_here(tmp_path / "one")), losses(train_in_two_processes(tmp_path / "two"))
    assert len(alone) == 8 and alone[-2] < alone[0] - 0.05
    np.testing.assert_allclose(together, alone, atol=1e-4)
    one, two = (load_model(TRAINED, lora=tmp_path / name / "my-adapter") for name in ("one", "two"))
    chex.assert_trees_all_close(jax.tree.leaves(two), jax.tree.leaves(one), atol=1e-4)
