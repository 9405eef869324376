"""Pictures in `model(...)`, against transformers and PEFT (tests/golden/README.md)."""

import hashlib
import json
import shutil

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from PIL import Image

from strata_jax import Engine, StrataError, load_model
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.adapter import WEIGHTS
from strata_jax.checkpoint.encoder_layout import transformers_name
from strata_jax.engine.load_model import pending_model
from strata_jax.model import Loader, Patches, PictureSpans, Source, rotary_positions
from strata_jax.model.serving import EditedCheckpoint, engine_encoder
from strata_jax.text.pictures import Picture, PictureLimits, PlacedPicture, Prompt, prepare
from tests.checkpoint.files import GOLDEN, SMALL, load_gguf, values_of
from tests.model.support import FLOAT32, assert_close, golden, logits_of, next_token_loss, noise, pictures_of, quick_jit

WANTED = golden("sees-qwen35")
IDS, PICTURES, PAD = WANTED["ids"], pictures_of(WANTED), 2
FIRST = WANTED["features"][:10]  # the rows of the first picture
ADAPTER = GOLDEN / "peft-sees-qwen35"
FOLDERS = ("sees-qwen35", "sees-qwen35moe", "sees-qwen4", "sees-qwen4moe", "sees-qwen4exp")


@quick_jit
def encode(encoder, patches):
    return encoder(patches)


@pytest.fixture
def model():
    return load_model(GOLDEN / "sees-qwen35")


@pytest.mark.parametrize(
    "name",
    [
        "converted-sees-qwen4exp.gguf",
        # The tests of hooks and of adapters below read qwen35's folder and its GGUF.
        *(pytest.param(name, marks=pytest.mark.slow) for name in FOLDERS),
        *(pytest.param(f"converted-{name}.gguf", marks=pytest.mark.slow) for name in ("sees-qwen35", "sees-qwen35moe")),
    ],
)
def test_two_pictures_with_text_between_them(name):
    wanted = golden(name.removeprefix("converted-").removesuffix(".gguf"))
    assert_close(logits_of(load_model(GOLDEN / name), wanted["ids"], pictures=pictures_of(wanted)), wanted["logits"])


@pytest.mark.parametrize(
    "case", json.loads((GOLDEN / "prepared-pixels.json").read_text()), ids="{0[height]}x{0[width]}".format
)
def test_prepared_pixels_are_those_of_transformers_processor(case):
    limits = PictureLimits(least_tokens=case["least_tokens"], most_tokens=case["most_tokens"])
    patches = Patches.of(prepare(Image.fromarray(noise(case["height"], case["width"])), limits).pixels)
    assert (patches.rows, patches.columns) == (case["rows"], case["columns"])
    assert hashlib.sha256(patches.values.tobytes()).hexdigest() == case["sha256"]


def test_rotary_positions_are_transformers():
    """Also with a padding entry, and in the text that a reply would add."""
    starts = np.flatnonzero(np.diff(IDS == PAD, prepend=False) & (IDS == PAD))
    spans = PictureSpans(np.r_[starts, 0], *np.vstack([WANTED["grids"], [0, 3]]).T)
    found = rotary_positions(np.arange(len(IDS) + 2), spans)
    chex.assert_trees_all_equal(found[:-2], WANTED["positions"].astype(np.int32))
    assert (found[-2:] == WANTED["positions"][-1] + [[1], [2]]).all()


@pytest.mark.parametrize(("implementation", "tolerance"), [("reference", 1e-4), ("interpret", 1e-2)])
def test_one_program_serves_every_picture_of_a_bucket(implementation, tolerance):
    """Beside kernels the operands are float16, which has 11 bits."""
    source = Source({}, implementation, widen=implementation == "reference")
    encoder = Loader().load(engine_encoder(open_checkpoint(GOLDEN / "sees-qwen35"), source), None)
    first, second = (Patches.of(pixels, 16) for pixels in PICTURES)
    program = encode.lower(encoder, first).compile()
    rows = np.concatenate([np.asarray(program(encoder, first))[:10], np.asarray(program(encoder, second))[:12]])
    chex.assert_trees_all_close(rows, WANTED["features"], atol=tolerance, rtol=0)


def test_a_screenshot_needs_no_matrix_of_all_scores(hollow_model):
    """At 1920 x 1080, the scores of all heads would take 4.3 GB."""
    encoder = pending_model("", hollow_model("35b", layers=1, encoder="full")).encoder
    encoder = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), encoder)
    x, grid = jax.eval_shape(lambda part: part(Patches.of(np.zeros((1088, 1920, 3), np.uint8))), encoder.patch_embed)
    program = quick_jit(lambda block, x, grid: block(x, grid)).lower(encoder.blocks[0], x, grid).compile()
    assert x.shape == (8160, 1152) and program.memory_analysis().temp_size_in_bytes < 600 << 20


@pytest.mark.slow
def test_each_sequence_of_a_batch_has_its_own_pictures(model):
    """The second sequence has none, and the third only the golden's first."""
    text = np.where(IDS == PAD, 9, IDS)
    shorter = np.where(np.arange(len(IDS)) < 24, IDS, text)
    logits = logits_of(model, np.stack([IDS, text, shorter]), pictures=[*PICTURES, PICTURES[0]])
    assert_close(logits[0], WANTED["logits"])
    assert_close(logits[1], logits_of(model, text))
    assert_close(logits[2, :24], WANTED["logits"][:24])


def test_the_encoders_points_are_captured_and_hooked(model):
    """Under `jit`, the ids are traced too."""

    @quick_jit
    def traced(model, ids, scale):
        hooks = {"encoder.blocks.1.mlp.output": lambda x: scale * x}
        return model(ids, pictures=PICTURES, hooks=hooks, capture=["encoder.*", "layers.0.residual"])

    def run(model, scale, ids=IDS):
        return jax.device_get(traced(model, ids, scale))

    with_a_stray_pad = np.where(np.arange(len(IDS)) == 0, PAD, IDS)
    assert np.isnan(run(model, 1.0, with_a_stray_pad)[0]).all()  # it cannot be refused

    logits, captured = run(model, 1.0)
    assert_close(logits, WANTED["logits"])
    assert_close(np.concatenate(captured["encoder.output"]), WANTED["features"])
    second = {name.removeprefix("encoder."): arrays[1] for name, arrays in captured.items()}
    added = second["embedding"] + second["blocks.0.attn.output"] + second["blocks.0.mlp.output"]
    assert added.shape == (48, 16) and len(captured) == 13
    assert_close(second["blocks.0.residual"], added)

    hooked, _ = run(model, 0.0)
    last = model.encoder.blocks[1].mlp.linear_fc2
    last.zero()
    last.bias[...] *= 0
    assert_close(hooked, run(model, 1.0)[0])
    assert np.abs(hooked - logits).max() > 0.1


@pytest.mark.slow
def test_the_encoders_gradients_are_transformers(model):
    def loss(encoder, model, pictures):
        model = nnx.clone(model)
        model.encoder = encoder
        return next_token_loss(model(IDS, pictures=pictures), IDS)

    pixels = [each.astype(np.float32) for each in PICTURES]
    gradients, of_pixels = quick_jit(jax.grad(loss, (0, 2)))(model.encoder, model, pixels)
    checkpoint = model.origin.checkpoint
    names = {id(tensor): name for name, tensor in checkpoint.encoder.tensors.items()}
    norms = {}
    for pending, gradient in zip(
        *map(jax.tree.leaves, (pending_model("", checkpoint).encoder, gradients)), strict=True
    ):
        name = names[id(pending.tensors[0])]
        theirs = transformers_name(name.removesuffix(".bias")).removeprefix("model.visual.")
        norms[theirs + (".bias" if name.endswith(".bias") else ".weight")] = float(np.linalg.norm(gradient))
    assert norms == pytest.approx(json.loads(str(WANTED["gradient_norms"])), rel=1e-4)
    assert all(np.abs(each).min() > 0 for each in of_pixels)


def test_pefts_adapter_reaches_the_encoder_and_is_saved_as_peft_saved_it(tmp_path):
    model = load_model(GOLDEN / "converted-sees-qwen35.gguf", lora=ADAPTER)
    assert_close(logits_of(model, IDS, pictures=PICTURES), WANTED["adapter_logits"])
    model.save_lora(tmp_path)
    chex.assert_trees_all_equal(*(safetensors.numpy.load_file(folder / WEIGHTS) for folder in (tmp_path, ADAPTER)))

    served = Loader().load(engine_encoder(model.origin.checkpoint, Source({}, widen=True)), None)
    assert jax.tree.all(jax.tree.map(np.array_equal, *map(jax.tree.leaves, (served, model.encoder))))


@pytest.mark.slow
def test_the_engine_serves_a_named_encoder_with_its_adapter(tmp_path):
    path = shutil.copy(GOLDEN / "converted-sees-qwen35.gguf", tmp_path)
    model = load_model(path, lora=ADAPTER, mmproj=GOLDEN / "mmproj-converted-sees-qwen35.gguf")
    prompt = Prompt(IDS.tolist(), tuple(map(PlacedPicture, (6, 25), map(Picture, PICTURES))))
    with Engine.from_model(model, **FLOAT32) as engine:
        assert_close(engine.logits(prompt), WANTED["adapter_logits"])


def test_only_a_target_that_names_the_encoder_adapts_it(model):
    assert not any(path.startswith("encoder") for path in model.add_lora("*proj"))
    assert model.add_lora("encoder.*.qkv") == ["encoder.blocks.0.attn.qkv", "encoder.blocks.1.attn.qkv"]
    with pytest.raises(StrataError, match=r"'linear_fc1'; this model has .*encoder\.\*\.linear_fc1"):
        model.add_lora("linear_fc1")


def test_a_folders_encoder_is_saved_as_llama_cpp_converts_it(tmp_path):
    load_model(GOLDEN / "sees-qwen35moe").save(tmp_path / "m.gguf")
    keys, arrays = load_gguf(tmp_path / "mmproj-m.gguf")
    wanted_keys, wanted = load_gguf(GOLDEN / "mmproj-converted-sees-qwen35moe.gguf")
    chex.assert_trees_all_equal(arrays, wanted)
    assert not any(wanted_keys.pop("clip.vision.is_deepstack_layers"))
    assert {key: value for key, value in wanted_keys.items() if key.startswith("clip.")}.items() <= keys.items()


def test_an_edited_encoder_is_saved_and_served(tmp_path):
    model = load_model(GOLDEN / "converted-sees-qwen35.gguf")
    model.add_lora(["encoder.patch_embed.proj", "encoder.blocks.0.attn.qkv"])
    qkv = model.encoder.blocks[0].attn.qkv
    for adapter in (qkv, model.encoder.patch_embed.proj):
        adapter.lora_b[...] += 0.1
    qkv.base_module.bias[...] += 0.5
    model.encoder.patch_embed.positions[...] *= 2
    patches = Patches.of(PICTURES[0])
    wanted = np.asarray(model.encoder(patches))
    assert np.abs(wanted - FIRST).max() > 0.1

    model.save(tmp_path / "edited.gguf")
    assert_close(load_model(tmp_path / "edited.gguf").encoder(patches), wanted)
    served = engine_encoder(EditedCheckpoint.of(model.origin.checkpoint, model), Source({}, widen=True))
    assert_close(Loader().load(served, None)(patches), wanted)


def test_saving_keeps_a_quantised_encoders_bytes_and_replaces_no_other_file(tiny_model, tmp_path):
    path = tiny_model(
        "tiny-qwen35", f32=True, encoder="tiny", encoder_type="Q8_0", **SMALL | {"layers": 1, "experts": 0}
    )
    model = load_model(path)
    (tmp_path / "mmproj-taken.gguf").write_bytes(b"another's")
    with pytest.raises(StrataError, match=r"mmproj-taken\.gguf"):
        model.save(tmp_path / "taken.gguf")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"another's"]

    model.save(tmp_path / "m.gguf")
    before, after = (open_checkpoint(each).encoder.tensors for each in (path, tmp_path / "m.gguf"))
    chex.assert_trees_all_equal(values_of(before), values_of(after))
    assert (after["mm.0"].type, after["v.blk.0.ffn_down"].type) == ("Q8_0", "F16")


@pytest.mark.slow
def test_a_conversation_is_read_through_the_template(tiny_model):
    model = load_model(tiny_model("tiny-qwen35", f32=True, encoder="tiny", **SMALL | {"layers": 1, "experts": 0}))
    image = Image.fromarray(noise(256, 256))
    prompt = model.template.prompt([{"role": "user", "content": [{"type": "image", "image": image}]}])
    logits = logits_of(model, prompt)
    assert_close(logits, logits_of(model, prompt.ids, pictures=[np.asarray(image)]))
    assert np.abs(logits - logits_of(model, prompt.ids))[-1].max() > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pictures": PICTURES[:1]}, r"runs of \[10\] pad tokens \(id 2\).* 22 pad tokens"),
        ({"pictures": PICTURES[::-1]}, r"runs of \[12, 10\]"),
        ({"pictures": [noise(33, 64)]}, r"sides in 32s, not \[33, 64, 3\]"),
        ({"pictures": ["cat.png"]}, "not a str; model.template.picture"),
        ({"pictures": PICTURES[0]}, "must be a list"),
        ({"pictures": PICTURES, "capture": ["encoder.blocks.2.residual"]}, "N from 0 to 1"),
        ({"capture": ["encoder.output"]}, r"only model\(ids, pictures"),
    ],
)
def test_what_does_not_fit_is_refused(model, arguments, message):
    with pytest.raises(StrataError, match=message):
        model(IDS, **arguments)


def test_a_model_without_an_encoder_says_why():
    blind = load_model(GOLDEN / "sees-qwen35", mmproj="none")
    with pytest.raises(StrataError, match="cannot see, as it was loaded with --mmproj none"):
        blind(Prompt(IDS.tolist(), (PlacedPicture(6, Picture(PICTURES[0])),)))
