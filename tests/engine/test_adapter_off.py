"""A request that turns the loaded adapter off."""

import pytest

from strata_jax import Engine, StrataError, load_model
from strata_jax.text.pictures import Picture, PlacedPicture, Prompt
from tests.engine.support import GOLDEN, PLAIN, SAMPLED, as_on_a_gpu, bits, random_ids
from tests.model.support import assert_close, golden, pictures_of

SHAPE = PLAIN | {"max_context": 64, "prefill": 16, "kv": "f32", "batch": 2}
REPLY = SAMPLED | {"max_new_tokens": 6, "logprobs": 3}
PROMPT = random_ids(40, vocab=100)


def adapted_model():
    model = load_model(GOLDEN / "hf-llama")
    for path in model.add_lora(["q_proj", "head.output"]):
        module = model
        for name in path.split("."):
            module = module[int(name)] if name.isdigit() else getattr(module, name)
        module.lora_b[...] += 0.05 * (1 + module.lora_a[0, 0])
    return model


def test_it_has_the_bits_of_the_model_alone_and_reuses_only_its_own_kind():
    with Engine.load(GOLDEN / "hf-llama", **SHAPE) as alone:
        wanted, wanted_score = alone.generate(PROMPT, **REPLY), alone.score(PROMPT)
        with pytest.raises(StrataError, match="none is loaded"):
            alone.generate(PROMPT, adapter=False)
    with Engine.from_model(adapted_model(), **SHAPE) as engine:
        adapted, cold = (engine.generate(PROMPT, adapter=each, **REPLY) for each in (True, False))
        together = [engine.submit(PROMPT, adapter=each, **REPLY) for each in (True, False)]
        assert [bits(each.result) for each in together] == [bits(adapted), bits(wanted)]
        assert (cold.reused_tokens, together[1].result.reused_tokens) == (0, len(PROMPT) - 8)
        assert bits(cold) == bits(wanted) != bits(adapted)
        assert engine.score(PROMPT, adapter=False).logprobs.tolist() == wanted_score.logprobs.tolist()


@pytest.mark.slow
def test_the_fused_loop_leaves_it_out():
    with Engine.from_model(adapted_model(), **SHAPE) as engine:
        wanted = engine.generate(PROMPT, adapter=False, **REPLY)
        fused = as_on_a_gpu(engine, fused=True).generate(PROMPT, adapter=False, **REPLY)
    assert fused.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)  # a CPU rounds otherwise inside a loop


@pytest.mark.slow
def test_the_encoder_leaves_its_adapter_out_too():
    wanted = golden("sees-qwen35")
    prompt = Prompt(wanted["ids"].tolist(), tuple(map(PlacedPicture, (6, 25), map(Picture, pictures_of(wanted)))))
    in_float32 = SHAPE | {"main_device": "cpu:0"}  # a GPU rounds the activations to float16
    with Engine.load(GOLDEN / "sees-qwen35", lora=GOLDEN / "peft-sees-qwen35", **in_float32) as engine:
        assert abs(engine.logits(prompt) - wanted["logits"]).max() > 1e-2
        assert_close(engine.logits(prompt, adapter=False), wanted["logits"])
