"""/props, in llama.cpp's shape."""

import strata_jax
from strata_jax.options import GenerateOptions
from strata_jax.server.replies import Json, Served

_SHARED_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")


def properties(served: Served) -> Json:
    engine, defaults = served.engine, GenerateOptions.of(**served.sampling)
    parameters = {name: getattr(defaults, name) for name in _SHARED_NAMES}
    parameters |= {
        "repeat_penalty": defaults.repetition_penalty,
        "n_predict": served.sampling.get("max_new_tokens", -1),
    }
    return {
        "default_generation_settings": {"n_ctx": engine.plan.max_context, "params": parameters},
        "total_slots": engine.stats().slots,
        "model_alias": served.name,
        "model_path": served.name,  # the folders of this machine are not a client's business
        "modalities": {"vision": served.sees, "audio": False},
        "chat_template": engine.template.source or "",
        "eos_token": "".join(map(engine.tokenizer.token_text, engine.tokenizer.end_ids[:1])),
        "build_info": f"strata-jax {strata_jax.__version__}",
    }
