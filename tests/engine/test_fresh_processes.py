"""The compiler has no say in rounding."""

import json
import os
import subprocess
import sys

import pytest

from strata_jax import Engine

OPTIONS = {"max_context": 64, "spec": 1, "suffix_draft": 0, "mtp": "none"}
REQUEST = {"max_new_tokens": 30, "temperature": 1, "ignore_eos": True}
SCRIPT = """
import json, sys
from strata_jax import Engine
model, options, request = json.loads(sys.argv[1])
result = Engine.load(model, **options).generate([5, 6, 7], **request)
print(json.dumps([result.tokens, result.logprobs]))
"""


@pytest.mark.slow
def test_a_fresh_process_that_compiles_a_split_model_anew_gives_the_same_bits(tiny_model, tmp_path):
    model = str(tiny_model("tiny-qwen35moe", layers=2))
    with Engine.load(model, **OPTIONS) as engine:
        here = engine.generate([5, 6, 7], **REQUEST)
    options = OPTIONS | {"compilation_cache": "off", "layer_split": 1, "split_device": 0}
    child = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps([model, options, REQUEST])],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(child.stdout) == [here.tokens, here.logprobs]
    assert len(set(here.logprobs)) == 30
    assert not list(tmp_path.iterdir())
