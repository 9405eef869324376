"""`strata-jax inspect`: what a model's headers say, and where its parts would go."""

import json
from typing import TYPE_CHECKING, Any

from strata_jax.checkpoint import describe, format_description, open_checkpoint
from strata_jax.cli.flags import Given, chosen
from strata_jax.options import InspectOptions, LoadOptions

if TYPE_CHECKING:
    from strata_jax.placement.plan import Plan

# Other load flags ask for a plan.
_OF_THE_FILES = ("quantize", "mtp", "draft_vocab", "draft_head_type", "lora", "mmproj")
_OF_THE_PLAN = ("max_context", "chunk", "ngram_table", "expert_slots", "experts_on_disk", "reuse_memory", "notes")


def _plan_as_json(plan: "Plan") -> dict[str, Any]:
    stages = [
        {
            "device": stage.device.name,
            "layers": [stage.layers[0], stage.layers[-1]],
            "cache_slots": plan.pool_at(stage.place).layout.slots or None,
        }
        for stage in plan.stages
    ]
    return {
        "stages": stages,
        "draft_device": plan.draft_device.name if plan.draft_device else None,
        "worker_devices": sorted({each.device.name for each in plan.places if each.in_worker}),
        "arithmetic": plan.arithmetic.reason,
        **{name: getattr(plan, name) for name in _OF_THE_PLAN},
        "uses": [use._asdict() for use in plan.uses],
        "budgets": dict(plan.budgets),
    }


def run(given: Given) -> None:
    load_flags = chosen(given, LoadOptions)
    options = LoadOptions.of(**load_flags)
    cards = InspectOptions.of(**chosen(given, InspectOptions)).assume_gpus
    files = {name: getattr(options, name) for name in _OF_THE_FILES}
    checkpoint = open_checkpoint(given["model"], download=False, **files)
    description, plan = describe(checkpoint), None
    if given.get("plan", bool(cards or load_flags.keys() - _OF_THE_FILES)):
        from strata_jax.engine.loading import plan_for  # only a plan needs JAX
        from strata_jax.placement.devices import assumed
        from strata_jax.placement.planner import make_plan

        plan = (
            make_plan(checkpoint, options, assumed(cards, options.ram_limit))
            if cards
            else plan_for(checkpoint, options)
        )
    if given.get("json"):
        print(json.dumps(description | ({"plan": _plan_as_json(plan)} if plan else {})))
    else:
        print(
            format_description(description) + (f"\n\n{plan.arithmetic.reason}\n{plan.choices}\n{plan}" if plan else "")
        )
