import chex
import numpy as np
import pytest
import scipy.special

from tests.server.models import CONTEXT
from tests.server.support import USES_COMPLETIONS

pytestmark = USES_COMPLETIONS

IDS = np.random.default_rng(0).integers(256, 1000, 32).tolist()  # words, so that each token has text of its own


def test_text_and_ids_are_one_prompt(site):
    expected = site.engine.generate("<|im_start|>once upon", max_new_tokens=16)
    for prompt in ("<|im_start|>once upon", site.engine.encode("<|im_start|>once upon")):
        reply = site.complete(prompt)
        [choice] = reply.choices
        assert (reply.object, choice.text, choice.logprobs) == ("text_completion", expected.text, None)
        assert (reply.usage.completion_tokens, choice.finish_reason) == (16, "length")


def test_logit_bias_in_openais_form_and_in_llama_cpps(site):
    spell = site.engine.tokenizer.token_text
    assert site.complete(IDS, max_tokens=3, logit_bias={"300": 100}).choices[0].text == 3 * spell(300)
    best, second = np.argsort(-site.engine.logits(IDS)[-1])[:2].tolist()
    [choice] = site.complete(IDS, max_tokens=1, logprobs=0, extra={"logit_bias": [[best, False]]}).choices
    assert choice.logprobs.tokens == [spell(second)]


def test_several_prompts(site):
    prompts = [IDS[:5], IDS[5:14], IDS[:2]]
    reply = site.complete(prompts, n=2, max_tokens=6)
    alone = [site.complete(prompt, max_tokens=6).choices[0].text for prompt in prompts]
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(np.repeat(alone, 2)))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (16, 36)


def test_echo_scores_the_prompt(site):
    [choice] = site.complete(IDS, echo=True, logprobs=2, max_tokens=0).choices
    rated, spell = choice.logprobs, site.engine.tokenizer.token_text
    expected = scipy.special.log_softmax(site.engine.logits(IDS), axis=1)[:-1]
    assert rated.tokens == list(map(spell, IDS))
    assert (rated.token_logprobs[0], rated.top_logprobs[0]) == (None, None)
    chex.assert_trees_all_close(np.float32(rated.token_logprobs[1:]), expected[range(31), IDS[1:]], atol=1e-5)
    assert [max(top, key=top.get) for top in rated.top_logprobs[1:]] == list(map(spell, expected.argmax(1)))
    assert all(token in top for token, top in zip(rated.tokens[1:], rated.top_logprobs[1:], strict=True))
    assert choice.text == "".join(rated.tokens)
    assert rated.text_offset == [len("".join(rated.tokens[:count])) for count in range(32)]


@pytest.mark.parametrize("prompt", ["a", "<|im_start|>caf\N{LATIN SMALL LETTER E WITH ACUTE} au lait"])
def test_echo_streams_as_it_reads_whole(site, prompt):
    asked = {"echo": True, "logprobs": 0, "max_tokens": 5}
    [whole], plain = site.complete(prompt, **asked).choices, site.complete(prompt, max_tokens=5)
    parts = [chunk.choices[0] for chunk in site.complete(prompt, stream=True, **asked)]
    assert "".join(part.text for part in parts) == whole.text == prompt + plain.choices[0].text
    assert [each for part in parts for each in part.logprobs.token_logprobs] == whole.logprobs.token_logprobs
    assert len(whole.logprobs.tokens) == plain.usage.total_tokens
    assert whole.logprobs.text_offset[-5] == len(prompt)


def test_models(site):
    [model] = site.client.models.list()
    assert (model.id, model.max_model_len) == ("random", CONTEXT)
    assert site.client.models.retrieve("random") == model
