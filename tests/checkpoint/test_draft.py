import chex
import gguf
import numpy as np
import pytest

from strata_jax.checkpoint import dequantize, open_checkpoint, quantize, sidecar, write_draft_head
from strata_jax.errors import StrataError
from strata_jax.runners.draft_training.agreement import first_draft_logits, load_head
from strata_jax.runners.draft_training.replies import Conversation
from strata_jax.runners.synth_gguf import generate, random_blocks
from tests.checkpoint.files import (
    GOLDEN,
    PRESETS,
    Q2_0,
    load_folder,
    load_gguf,
    mtp_as_hf,
    save_folder,
    save_gguf,
    values_of,
)

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def block_of(path):
    return values_of(open_checkpoint(path).draft.tensors)


def assert_block(model, expected):
    chex.assert_trees_all_close(values_of(model.draft.tensors), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_sidecar_gguf_equals_the_layer_inside(small, preset):
    inside, bare = open_checkpoint(small(preset)), small(preset, mtp="none")
    beside = open_checkpoint(bare, mtp=small(preset, mtp="only"))
    assert_block(beside, values_of(inside.draft.tensors))
    for model in (inside, beside):
        assert model.draft.embedding is model.tensors["token_embd"]
        assert model.draft.head is model.tensors["output"]
        assert (model.draft.sparse, model.draft.token_map) == (preset == "tiny-qwen4exp", None)
    assert open_checkpoint(bare).draft is None
    assert open_checkpoint(small(preset), mtp="none").draft is None


def test_a_shared_sidecar_with_ratio_zero_attends_densely(tmp_path, small):
    metadata, arrays = load_gguf(small(mtp="only"))
    metadata["qwen4exp.attention.compress_ratios"][4] = 0
    path = save_gguf(tmp_path / "h.gguf", metadata, {name: a for name, a in arrays.items() if name.startswith("blk.")})
    model = open_checkpoint(small(mtp="none"), mtp=path)
    assert not model.draft.sparse
    assert_block(model, {name: array for name, array in block_of(small()).items() if "indexer" not in name})


def test_the_early_spelling_uses_the_sidecars_mixer(tmp_path, small):
    metadata, arrays = load_gguf(small(mtp="only"))
    for part, name in {"norm": "blk.4.nextn.shared_head_norm", "down": "output_hc_down", "up": "output_hc_up"}.items():
        arrays[f"{name}.weight"] = arrays.pop(f"blk.4.nextn.hc_head_{part}.weight")
    path = save_gguf(tmp_path / "h.gguf", metadata, arrays)
    assert_block(open_checkpoint(small(mtp="none"), mtp=path), block_of(small()))


def test_overrides_and_the_trunks_final_norm(tmp_path, small):
    metadata, arrays = load_gguf(small("tiny-qwen35"))
    embedding, head = np.random.default_rng(0).standard_normal((2, 320, 64), np.float32)
    arrays |= {"blk.4.nextn.embed_tokens.weight": embedding, "blk.4.nextn.shared_head_head.weight": head}
    del arrays["blk.4.nextn.shared_head_norm.weight"]
    draft = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays)).draft
    found = draft.embedding, draft.head, draft.tensors["nextn.shared_head_norm"]
    chex.assert_trees_all_equal([t.values() for t in found], [embedding, head, arrays["output_norm.weight"]])


@pytest.mark.parametrize("preset", PRESETS)
def test_safetensors_as_a_sidecar(tmp_path, small, preset):
    block = block_of(small(preset))
    for path in (save_folder(tmp_path, {}, mtp_as_hf(block)), tmp_path / "model.safetensors"):
        assert_block(open_checkpoint(small(preset, mtp="none"), mtp=path), block)


def random_head(model, ffn=96):
    """Random weights for a head that fits `model`, which has the tiny folders' sizes."""
    last = f"blk.{model.config.layers - 1}."
    shapes = {n.removeprefix(last): t.shape for n, t in model.tensors.items() if n.startswith(last) and "ffn" not in n}
    shapes |= {"ffn_gate": (ffn, 64), "ffn_up": (ffn, 64), "ffn_down": (64, ffn), "nextn.eh_proj": (64, 128)}
    shapes |= {f"nextn.{name}": (64,) for name in ("enorm", "hnorm", "shared_head_norm")}
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.5, 1.5, shape).astype(np.float32) for name, shape in shapes.items()}


def test_mtp_tensors_inside_a_folder(tmp_path):
    settings, arrays = load_folder(GOLDEN / "hf-qwen35")
    block = random_head(open_checkpoint(GOLDEN / "hf-qwen35"))
    second = {"mtp.layers.1.input_layernorm.weight": np.zeros(64, np.float32)}
    save_folder(tmp_path, settings, arrays | mtp_as_hf(block) | second)
    assert_block(open_checkpoint(tmp_path), block)
    assert open_checkpoint(tmp_path, quantize="q4_0").draft.tensors["nextn.eh_proj"].type == "Q4_0"


@pytest.fixture
def packed(small):
    """The small Flash-Next head with Q2_0 experts: its values, and the blocks of gate, up and down."""
    block, rng, experts = block_of(small()), np.random.default_rng(0), []
    for name in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
        experts.append(random_blocks(rng, "Q2_0", block[name].size // 64, 0.1).reshape(*block[name].shape[:2], -1, 18))
        block[name] = dequantize(experts[-1].reshape(*block[name].shape[:2], -1), "Q2_0")
    return block, experts


def test_stratas_gguf(tmp_path, small, packed):
    block, (gate, up, down) = packed
    arrays = mtp_as_hf(block)
    for part, raw in {"gate_up_proj": np.concatenate([gate, up], axis=1), "down_proj": down}.items():
        name = f"mtp.layers.0.mlp.experts.{part}"
        arrays[name] = (raw, arrays[name].shape, Q2_0)
    path = save_gguf(tmp_path / "h.gguf", {"general.architecture": "qwen4exp-mtp"}, arrays)
    assert_block(open_checkpoint(small(mtp="none"), mtp=path), block)


def test_stratas_directory(tmp_path, small, packed):
    block, (gate, up, down) = packed
    lines, data = [], b""
    for name, array in mtp_as_hf(block).items():
        if ".experts." not in name:
            name = name.removeprefix("mtp.").removeprefix("layers.0.")
            array = np.atleast_2d(array + 1 if "norm" in name else array)
            kind = {"self_attn.v_proj.weight": "q8_0", "mlp.shared_expert_gate.weight": "bf16"}.get(name, "f32")
            raw, data = quantize(array, kind).tobytes(), data + bytes(-len(data) % 256)
            lines.append(f"{name} {kind} {array.shape[0]} {array.shape[1]} {len(data)} {len(raw)}\r\n")
            data += raw
    for name, type in {"attn_v": "Q8_0", "ffn_gate_inp_shexp": "BF16"}.items():
        block[name] = dequantize(quantize(block[name], type), type)
    turns = np.stack([gate, up], axis=2)
    records = [
        p.tobytes()
        for e in range(4)
        for p in (turns[e, ..., 2:], down[e, ..., 2:], turns[e, ..., :2], down[e, ..., :2])
    ]
    files = {"dense.txt": "".join(lines).encode(), "dense.bin": data, "experts.bin": b"".join(records)}
    for name, content in (files | {"draft_vocab.bin": np.array([9, 2], "<i4").tobytes()}).items():
        (tmp_path / name).write_bytes(content)
    model = open_checkpoint(small(mtp="none"), mtp=tmp_path)
    assert_block(model, block)
    assert model.draft.token_map.tolist() == [9, 2]
    assert_block(open_checkpoint(small(mtp="none", experts=3), mtp=tmp_path), block)  # a pruned model
    chex.assert_trees_all_equal(model.draft.tensors["ffn_up_exps"].read(1, 3), up[1:3].reshape(2, 128, -1))
    chex.assert_trees_all_equal(model.draft.tensors["ffn_down_exps"].take(np.array([70])), down[1, 6].reshape(1, -1))
    for name, match in {"experts.bin": "experts.bin has", "dense.bin": "cut off", "dense.txt": "unreadable"}.items():
        (tmp_path / name).write_bytes(files[name][:20])
        with pytest.raises(StrataError, match=match):
            open_checkpoint(small(mtp="none"), mtp=tmp_path)


@pytest.mark.parametrize(
    "other", [{"layers": 8}, {"width": 128}, {"vocab": 400}, {"ffn": 64}, {"preset": "tiny-qwen35"}]
)
def test_a_head_of_another_geometry_is_refused(small, other):
    with pytest.raises(StrataError, match="made for another model"):
        open_checkpoint(small("tiny-qwen35moe"), mtp=small(**{"preset": "tiny-qwen35moe", "mtp": "only"} | other))


def test_a_pruned_model_drafts_with_all_the_experts_of_the_original_head(small):
    """A head reads none of the model's experts, so it must give what it gave beside the whole model."""
    sidecar_path = small("tiny-qwen35moe", mtp="only", experts=8)
    hidden, tokens = np.random.default_rng(0).standard_normal((8, 1, 64), np.float32), np.arange(8, dtype=np.int32)
    logits = []
    for experts in (8, 4):
        model = open_checkpoint(small("tiny-qwen35moe", mtp="none", experts=experts), mtp=sidecar_path)
        logits.append(first_draft_logits(load_head(model), Conversation(tokens, hidden, tokens, 1)))
    chex.assert_trees_all_equal(*logits)


def test_a_path_without_a_head_is_refused(tmp_path, small):
    for path, match in [(small(mtp="none"), "no draft head"), (tmp_path, "no draft head"), (tmp_path / "x", "no such")]:
        with pytest.raises(StrataError, match=match):
            open_checkpoint(small(), mtp=path)


@pytest.mark.parametrize(
    "content",
    [
        np.array([300, 49, 10], "<i4").tobytes(),
        b"300 49 10\n",
        b"\xef\xbb\xbf[300,\r\n49, 10]",
        "300\n49\n10".encode("utf-16"),
    ],
)
def test_a_draft_vocabulary_picks_rows_in_its_order(tmp_path, small, content):
    (tmp_path / "ids").write_bytes(content)
    model = open_checkpoint(small(), draft_vocab=tmp_path / "ids")
    rows = model.tensors["output"].values()[[300, 49, 10]]
    chex.assert_trees_all_equal((model.draft.token_map, model.draft.head.values()), (np.int32([300, 49, 10]), rows))
    head = open_checkpoint(small(), draft_vocab=tmp_path / "ids", draft_head_type="q4_0").draft.head
    chex.assert_trees_all_equal(head.read(), gguf.quants.quantize(rows, gguf.GGMLQuantizationType.Q4_0))


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (b"1 320", "id 320, out of range"),
        (b"-1", "id -1"),
        (b"4 5 4", "repeats the id 4"),
        (b"", "empty"),
        (b"cats", "neither"),
    ],
)
def test_a_bad_draft_vocabulary_is_refused(tmp_path, small, content, match):
    (tmp_path / "ids").write_bytes(content)
    with pytest.raises(StrataError, match=f"ids: .*{match}"):
        open_checkpoint(small(), draft_vocab=tmp_path / "ids")


def test_draft_options_that_cannot_work_are_refused(small):
    with pytest.raises(StrataError, match="choices are"):
        open_checkpoint(small(), draft_head_type="q4_k")
    with pytest.raises(StrataError, match="need a draft head"):
        open_checkpoint(small(mtp="none"), draft_head_type="q4_0")


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe"])  # a dense head also serves a model with experts
def test_our_own_head_round_trips(tmp_path, architecture):
    model = open_checkpoint(GOLDEN / f"hf-{architecture}")
    block, ids = random_head(model, ffn=48), np.array([7, 3, 100])
    write_draft_head(tmp_path / "h.gguf", model, block, ids, "a test")
    loaded = open_checkpoint(GOLDEN / f"hf-{architecture}", quantize="q4_0", mtp=tmp_path / "h.gguf")
    fitting = {name: array for name, array in block.items() if array.ndim == 2 and name != "ffn_down"}
    assert_block(
        loaded, block | {n: gguf.quants.dequantize(gguf.quants.quantize(a, Q8_0), Q8_0) for n, a in fitting.items()}
    )
    chex.assert_trees_all_equal(loaded.draft.head.read(), loaded.tensors["output"].read()[ids])
    fields = gguf.GGUFReader(tmp_path / "h.gguf").fields
    keys = [fields[f"strata.{key}"].contents() for key in ("format_version", "description", "draft_vocab")]
    assert keys == [1, "a test", [7, 3, 100]]


def test_our_own_head_may_bring_its_output_rows(tmp_path):
    model, rows = open_checkpoint(GOLDEN / "hf-llama"), np.eye(2, 64, dtype=np.float32) * 127
    write_draft_head(
        tmp_path / "h.gguf", model, random_head(model) | {"nextn.shared_head_head": rows}, np.array([7, 3])
    )
    chex.assert_trees_all_equal(open_checkpoint(GOLDEN / "hf-llama", mtp=tmp_path / "h.gguf").draft.head.values(), rows)


def test_a_faulty_head_is_not_written_over_a_good_one(tmp_path):
    model = open_checkpoint(GOLDEN / "hf-llama")
    (tmp_path / "h.gguf").write_text("good")
    with pytest.raises(StrataError, match="attn_k has shape"):
        write_draft_head(tmp_path / "h.gguf", model, random_head(model) | {"attn_k": np.zeros((3, 64))}, None, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["good"]


def test_our_own_head_is_refused_by_other_weights_and_older_versions(tmp_path, small, monkeypatch):
    model = open_checkpoint(small())
    write_draft_head(tmp_path / "h.gguf", model, block_of(small()), None, "")
    with pytest.raises(StrataError, match=f"made for another model.*{model.fingerprint}"):
        open_checkpoint(small(seed=1), mtp=tmp_path / "h.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(sidecar, "FORMAT_VERSION", 2)
        write_draft_head(tmp_path / "h.gguf", model, block_of(small()), None, "")
    with pytest.raises(StrataError, match=r"format version 2.*upgrade"):
        open_checkpoint(small(), mtp=tmp_path / "h.gguf")


def test_a_packaged_head_serves_its_own_model_only(tmp_path, small, monkeypatch):
    monkeypatch.setattr(sidecar, "PACKAGED_HEADS", tmp_path)
    write_draft_head(tmp_path / "h.gguf", open_checkpoint(small()), block_of(small()), None, "")
    assert open_checkpoint(small(mtp="none")).draft.source == str(tmp_path / "h.gguf")
    assert open_checkpoint(small()).draft.source == str(small())
    assert open_checkpoint(small(mtp="none"), mtp="none").draft is None
    assert open_checkpoint(small(mtp="none", seed=1)).draft is None


def test_the_fingerprint_survives_quantisation(tmp_path):
    paths = [
        generate("tiny-qwen35", tmp_path / f"{f32}.gguf", f32=f32, overrides={"layers": 1}) for f32 in (True, False)
    ]
    assert open_checkpoint(paths[0]).fingerprint == open_checkpoint(paths[1]).fingerprint
