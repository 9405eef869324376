"""What a full-size picture encoder changes in a plan, from headers alone."""

import dataclasses

from strata_jax.options import LoadOptions
from strata_jax.placement.planner import make_plan
from tests.placement.rigs import cpu, gpu


def test_on_a_12_gb_card_the_encoder_costs_text_no_slots_and_no_context(hollow_model):
    seeing = hollow_model("flash-next", encoder="full")
    with_encoder, without = (
        make_plan(each, LoadOptions.of(batch=2), [gpu(0, 11.4), cpu(free=58)])
        for each in (seeing, dataclasses.replace(seeing, encoder=None))
    )
    assert with_encoder.sees and with_encoder.has_expert_cache
    assert (with_encoder.max_context, with_encoder.chunk) == (without.max_context, without.chunk)
    assert with_encoder.expert_slots == without.expert_slots
