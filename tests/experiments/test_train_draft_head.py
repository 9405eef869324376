import functools

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from pallas_kernels.attention import with_own_pages
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import open_checkpoint, write_draft_head
from strata_jax.checkpoint.sidecar import PACKAGED_HEADS
from strata_jax.errors import StrataError
from strata_jax.model import Decoder, Loader, Source, StateShape
from strata_jax.model.weights import raw_rows
from strata_jax.runners.draft_training import head, replies
from strata_jax.runners.draft_training.agreement import first_draft_logits, load_head, measure_agreement
from strata_jax.runners.draft_training.fitting import Recipe, choose_vocabulary, draw_sequence
from strata_jax.runners.draft_training.prompts import HELD_OUT, make_prompts
from strata_jax.runners.draft_training.replies import Conversation, Request, collect_replies
from strata_jax.runners.texts import questions
from strata_jax.runners.train_draft_head import train
from tests.experiments.models import model_to_train_for
from tests.model.support import through_layers

LENGTH = 48
SIZES = {"draft_vocab_size": 512, "length": LENGTH, "slots": 8}
PROMPTS = [f"count to {number}" for number in range(12)]


@pytest.fixture
def model(tiny_model):
    """model(preset): the path of a small model with random weights."""
    return functools.partial(model_to_train_for, tiny_model)


def read_as_prompt(checkpoint, tokens):
    """The states and logits of one chunk, which is another path through the model than the wide window."""
    config = checkpoint.config
    table = raw_rows(checkpoint.tensors["per_layer_token_embd"], False) if config.ngram else None
    decoder = Loader().load(Decoder(config, Source(checkpoint.tensors, widen=True), table=table), jax.devices()[0])
    padded, zero = np.pad(tokens, (2, 0), constant_values=-1), np.zeros(1, np.int32)

    @jax.jit
    def read(decoder, recent):
        rows = Rows.of(len(tokens), zero, zero + len(tokens), zero, zero, chunk=True)
        residual, step = decoder.embedding(recent, rows)
        states = with_own_pages(decoder.empty_state(StateShape(1, 256, "bf16")))
        return decoder.head(through_layers(decoder, residual, states, None, step)[0])

    return jax.device_get(read(decoder, np.stack([padded[2:], padded[1:-1], padded[:-2]], 1)))


@pytest.mark.parametrize("preset", ["tiny-qwen35", "tiny-qwen4exp"])
def test_training_forward_pass_equals_the_written_head(model, preset, tmp_path):
    checkpoint, rng = open_checkpoint(model(preset)), np.random.default_rng(0)
    config, vocabulary = checkpoint.config, np.arange(3, 500, 5)
    tensors = {
        name: each + rng.normal(0, each.shape[-1] ** -0.5, each.shape).astype(np.float32)
        for name, each in head.initial_tensors(checkpoint, 64, 0).items()
    }
    write_draft_head(tmp_path / "head.gguf", checkpoint, tensors, vocabulary)
    written = open_checkpoint(model(preset), mtp=tmp_path / "head.gguf")
    stored = {name: each.values() for name, each in written.draft.tensors.items()}
    hidden = rng.normal(size=(41, config.streams, config.width)).astype(np.float32)
    tokens = rng.integers(config.vocab, size=41, dtype=np.int32)
    expected = first_draft_logits(load_head(written), Conversation(tokens, hidden, tokens, 1))

    def forward(tensors):
        module, names = head.load_draft_head(checkpoint, tensors, vocabulary)
        chex.assert_trees_all_equal(
            dict(zip(names, jax.tree.leaves(nnx.state(module, head.TRAINED)), strict=True)), tensors
        )
        return jax.jit(head.read_sequence)(module, hidden[:-1], tokens[1:], np.arange(40))[1]

    chex.assert_trees_all_close(forward(stored), expected, atol=1e-4)
    assert np.linalg.norm(forward(tensors) - expected) < 0.03 * np.linalg.norm(expected)  # Q8_0's error


@pytest.mark.parametrize("preset", ["tiny-qwen3", "tiny-qwen4exp"])
@pytest.mark.slow
def test_replies_equal_reading_them_as_a_prompt(model, preset, tmp_path):
    """The last conversations reuse slots."""
    checkpoint = open_checkpoint(model(preset))
    requests = [Request(prompt) for prompt in PROMPTS] + [Request(PROMPTS[-1], 1.0, seed) for seed in (1, 2)]
    *_, greedy, sampled, resampled = collect_replies(model(preset), requests, tmp_path, length=LENGTH, slots=8)
    hidden, logits = read_as_prompt(checkpoint, greedy.tokens)
    chex.assert_trees_all_close(greedy.hidden.astype(np.float32), hidden, atol=0.01 * hidden.std(), rtol=1e-3)
    reply = slice(greedy.prompt_length - 1, None)
    chex.assert_trees_all_equal(greedy.greedy[reply], logits[reply].argmax(-1).astype(np.int32))
    assert len(greedy.tokens) == LENGTH > greedy.prompt_length + 8
    chex.assert_trees_all_equal(greedy.tokens[1:], greedy.greedy[:-1])
    assert len({each.tokens.tobytes() for each in (greedy, sampled, resampled)}) == 3
    assert (sampled.tokens[1:] != sampled.greedy[:-1]).any()
    model_head = head.load_model_head(checkpoint, np.arange(0, 512, 2))
    chex.assert_trees_all_close(head.model_logits(model_head, hidden), logits[:, ::2], atol=1e-4)


def test_replies_on_disk_open_without_a_version_and_are_refused_if_damaged(tmp_path):
    fields = {"tokens": [1, 2], "hidden": [[[0.5]], [[1.5]]], "greedy": [2, 3], "prompt_length": 1}
    np.savez(tmp_path / "first.npz", **fields)
    assert replies._read(tmp_path / "first.npz").greedy.tolist() == [2, 3]
    np.savez(tmp_path / "later.npz", **fields, version=2)
    with pytest.raises(StrataError, match="has version 2"):
        replies._read(tmp_path / "later.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "first.npz").read_bytes()[:100])
    with pytest.raises(StrataError, match=r"cut\.npz.*delete it"):
        replies._read(tmp_path / "cut.npz")


@pytest.mark.slow
def test_a_trained_head_drafts_the_replies_that_it_saw(model, tmp_path, monkeypatch):
    path, out = model("tiny-qwen4exp"), tmp_path / "head.gguf"
    recipe = Recipe(steps=150, batch=1, sequence=128, ffn_width=128, noise=0)
    found = train(path, out, tmp_path, PROMPTS[:3], ["other"], recipe, **SIZES)
    monkeypatch.setattr(replies, "_generate", None)  # from here on the work folder must do
    trained = open_checkpoint(path, mtp=out)
    requests = [Request(PROMPTS[0]), Request("other")]
    seen, unseen = collect_replies(path, requests, tmp_path / "replies", length=LENGTH, slots=8)
    assert found.offered == found.in_vocabulary == len(unseen.tokens) - unseen.prompt_length
    recalled = measure_agreement(trained, [seen])
    assert recalled.agreed > 0.7 * recalled.offered > 0  # chance is 1 in 512


def test_rows_pair_a_state_with_the_next_token_and_state():
    tokens = np.arange(10, dtype=np.int32)
    rows = draw_sequence([Conversation(tokens, tokens[:, None, None], tokens, 2)], 12, np.random.default_rng(0))
    assert rows.hidden.ravel().tolist() == [*range(9), 0, 1, 2]
    assert rows.tokens.tolist() == rows.next_hidden.ravel().tolist() == [*range(1, 10), 1, 2, 3]
    assert rows.position[:9].tolist() == [*range(9)] and (np.diff(rows.position) > 0).all()


def test_vocabulary_prefers_tokens_of_many_conversations():
    conversations = [Conversation(np.array(ids), None, np.array(ids), 1) for ids in ([9, 9, 9, 7], [7, 5], [5, 8])]
    assert choose_vocabulary(conversations, 10, 3).tolist() == [5, 7, 8]


def test_built_in_prompts_are_seeded_varied_and_not_held_out():
    prompts = make_prompts(2000, 0)
    assert prompts[:50] == make_prompts(50, 0) != make_prompts(50, 1)
    assert len(set(prompts)) == 2000 and not any("{" in prompt for prompt in prompts)
    assert not set(prompts) & set(questions(HELD_OUT))


def test_prompt_files(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes("one {x}\r\n\r\ntwo\r\n".encode("utf-16"))
    assert questions(path) == ["one {x}", "two"]
    path.write_text(" \n")
    with pytest.raises(StrataError, match="is empty"):
        questions(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"held_out": ["a"]}, "both trained on and held out"),
        ({"prompts": ["1" * LENGTH]}, "raise --length"),
        ({"recipe": Recipe(ffn_width=65)}, "a multiple of 64"),
        ({"out": "missing/head.gguf"}, "folder that exists"),
        ({"out": "tiny-qwen35.gguf"}, "also an input"),
    ],
)
def test_mistakes_are_named_before_any_work(model, tmp_path, change, message):
    path = model("tiny-qwen35")
    options = {"prompts": ["a"], "held_out": ["b"], "out": "head.gguf", "recipe": Recipe()} | SIZES | change
    with pytest.raises(StrataError, match=message):
        train(path, path.parent / options.pop("out"), tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_shipped_head_is_at_most_8_mb():
    assert 0 < (PACKAGED_HEADS / "smollm2-135m-instruct.gguf").stat().st_size <= 8_000_000
