import jax
import numpy as np
import pytest

from pallas_kernels.weights import PLAIN, Layout
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.quants import BLOCKS
from strata_jax.checkpoint.storage import LocalFile
from strata_jax.model import Loader, Source, weights
from strata_jax.placement.host_memory import HostMemory
from strata_jax.runners.synth_gguf import random_blocks


def test_pieces_make_the_whole_and_none_is_converted_before_it_has_arrived(tiny_model, monkeypatch):
    source, device = Source(open_checkpoint(tiny_model("tiny-qwen35moe")).tensors, widen=True), jax.devices()[0]
    waited, converted = [], []

    def wait(tree, real=jax.block_until_ready):
        waited.extend(jax.tree.leaves(tree))
        return real(tree)

    def convert(raws, *others, real=weights._convert):
        converted.extend(raws)
        assert all(any(raw is each for each in waited) for raw in raws)
        return real(raws, *others)

    monkeypatch.setattr(jax, "block_until_ready", wait)
    monkeypatch.setattr(weights, "_convert", convert)
    monkeypatch.setattr(weights, "_FEW_WEIGHTS", 0)
    monkeypatch.setattr(weights, "_PIECE_WEIGHTS", 100_000)  # 1,024 rows of 256 in three pieces, the last overlapping
    loaded = Loader().load(source.matrix("token_embd"), device)
    assert len(converted) == 3
    np.testing.assert_array_equal(loaded.data, source.tensors["token_embd"].values())


@pytest.mark.parametrize("widen", [False, True])
def test_an_array_in_host_ram_is_converted_where_it_lies(tiny_model, monkeypatch, widen):
    source, device = Source(open_checkpoint(tiny_model("tiny-qwen35moe")).tensors, widen=widen), jax.devices()[0]
    experts = source.at("blk.0.").experts(on_host=True)
    wanted = Loader().load(experts, device).data
    monkeypatch.setattr(
        weights, "_PIECE_WEIGHTS", 7 * 3 * 256 * 256
    )  # 16 experts in three pieces, the last overlapping
    monkeypatch.setattr(LocalFile, "read", None)  # which would make a fresh array
    memory = HostMemory()  # which must outlive its arrays
    np.testing.assert_array_equal(Loader(host_array=memory.array).load(experts, device).data, wanted)


@pytest.mark.parametrize("type_name", ["BF16", "F16", "Q8_0", "Q4_K", "Q6_K", "IQ3_S", "NVFP4"])
def test_numpy_widens_to_the_same_bits_as_a_program(type_name):
    """A piece's size chooses between the two."""
    raw = np.asarray(random_blocks(np.random.default_rng(0), type_name, 2 * 16 * 256 // BLOCKS[type_name][0], 0.1))
    raws, types, layouts = [raw.reshape(2, 16, -1)], (type_name,), (Layout(PLAIN, 16, 256),)
    np.testing.assert_array_equal(
        weights._widen_in_numpy(raws, types), weights._convert(raws, types, layouts, 16 * 256)
    )
