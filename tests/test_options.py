import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.options import GenerateOptions, LoadOptions


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("spec", " 3 ", 3),
        ("spec", np.int64(3), 3),
        ("spec", None, 4),
        ("kv", "INT8", "int8"),
        ("layer_split", "16, 32", (16, 32)),
        ("layer_split", [16, 32], (16, 32)),
        ("layer_split", 16, (16,)),
        ("layer_split", "auto", "auto"),
        ("expert_cache", "4096", 4096),
        ("vram_limit", "12GiB, 1.5 gb", (12 << 30, 1_500_000_000)),
        ("reuse_memory", 1000, 1000),
        ("ram_limit", "28G", 28 * 10**9),
        ("max_context", "128k", 131072),
        ("lora", "caf\udce9", "caf\udce9"),  # a Latin-1 name, as Python reads it from the command line
    ],
)
def test_flags_and_python_values_read_alike(name, given, value):
    assert getattr(LoadOptions.of(**{name: given}), name) == value


@pytest.mark.parametrize(
    ("kind", "name", "value", "wanted"),
    [
        (LoadOptions, "spec", 9, "a whole number from 0 to 8"),
        (LoadOptions, "spec", 2.5, "a whole number"),
        (LoadOptions, "batch", True, "a whole number"),
        (LoadOptions, "kv", "fp8", "one of f32, bf16, int8"),
        (LoadOptions, "layer_split", "16,", "auto, none or a whole number"),
        (LoadOptions, "layer_split", [], "auto, none or a whole number"),
        (LoadOptions, "vram_limit", "12 gigs", "a size such as"),
        (LoadOptions, "ram_limit", "1,5GB", "a size such as"),
        (LoadOptions, "ram_limit", "9" * 400, "a size such as"),
        (LoadOptions, "reuse", "no", "true or false"),
        (LoadOptions, "main_device", 1.5, "a device"),
        (GenerateOptions, "max_new_tokens", -1, "a whole number from 0 up"),
        (GenerateOptions, "seed", "9" * 5000, "a whole number"),
        (GenerateOptions, "temperature", float("nan"), "a number from 0"),
        (GenerateOptions, "temperature", 10**400, "a number from 0"),
        (GenerateOptions, "top_p", 0, "a number above 0"),
        (GenerateOptions, "repetition_penalty", 1e-50, "a number from 0.01"),
        (GenerateOptions, "stop", ["a", ""], "strings that are not empty"),
        (GenerateOptions, "logit_bias", '{"42": 101}', "up to 1024 token ids"),
        (GenerateOptions, "drafter", [1], "a function"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_bad_value_gets_a_short_message_with_its_flag(kind, name, value, wanted):
    flag = "max-new" if name == "max_new_tokens" else name.replace("_", "-")
    with pytest.raises(StrataError, match=rf"{name} \(--{flag}\) must be {wanted}") as refusal:
        kind.of(**{name: value})
    assert len(str(refusal.value)) < 200


def test_numpys_largest_seed_and_biases_as_json_are_read_exactly():
    options = GenerateOptions.of(seed=np.uint64(2**64 - 1), logit_bias='{"42": -5}')
    assert (options.seed, options.logit_bias) == (2**64 - 1, {42: -5.0})
