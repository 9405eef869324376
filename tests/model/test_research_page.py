"""The examples of docs/research.md, in their order, on tiny models. test_meshes.py runs the one for several hosts."""

import re

import numpy as np
import pytest

from strata_jax import load_model
from tests.checkpoint.files import SMALL
from tests.hub import GRANITE, SMOLLM
from tests.model.support import GOLDEN, assert_close, logits_of


@pytest.mark.slow
def test_the_examples_run(tiny_model, tmp_path, monkeypatch):
    dense = tiny_model("tiny-qwen3", f32=True, mtp="none", **SMALL | {"layers": 8, "experts": 0})
    stand_ins = {SMOLLM: dense, GRANITE: GOLDEN / "hf-qwen3moe"}
    page = (GOLDEN.parents[1] / "docs" / "research.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "jax.distributed" not in example:
            exec(re.sub(r'(?<=load_model\()"([^"]+)"', lambda name: repr(str(stand_ins[name[1]])), example), names)

    # The last logits are the mesh's, of the model that was then saved.
    assert_close(np.asarray(names["logits"])[-1], logits_of(load_model("edited.gguf"), np.array(names["ids"][0])))
    assert not names["experts"].values(2).up.any()
