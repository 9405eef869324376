"""The sizes and tensor types of the models that `synth_gguf` writes: published ones, and tiny ones for tests."""

import dataclasses
from typing import Any

from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.architectures.terms import Layers

SPLIT_RULE = "qwen35"  # of every preset's tokenizer


@dataclasses.dataclass(frozen=True)
class Preset:
    """Sizes, and the type of each kind of matrix. The defaults are the tiny sizes and a Q4_K_M pack's types.

    A type within the layers may be several, with spaces between. The layers then take them in turn.
    """

    architecture: str
    vocab: int = 1024
    width: int = 256
    layers: int = 4
    heads: int = 4
    kv_heads: int = 2
    head: int = 128
    rope: int = 32
    k_heads: int = 2
    v_heads: int = 6
    state: int = 128
    experts: int = 16
    used: int = 4
    ffn: int = 256
    rank: int = 64
    index_heads: int = 4
    index_head: int = 128
    budget: int = 32
    ple_row: int = 32
    ple_size: int = 1009  # 0 for no n-gram table
    embd: str = "Q8_0"
    out: str = "Q6_K"
    qkv: str = "Q8_0"
    gate: str = "Q8_0"
    o: str = "Q8_0"
    shared: str = "Q8_0"
    shared_down: str = "Q8_0"
    up: str = "Q4_K"
    down: str = "Q5_K"
    hc: str = "Q8_0"
    small: str = "F32"
    table: str = "IQ4_NL"
    encoder: str = "none"  # or a key of `ENCODERS`
    encoder_type: str = "F16"

    @property
    def kinds(self) -> Layers:
        return ARCHITECTURES[self.architecture].layers

    @property
    def has_table(self) -> bool:
        return self.kinds.ngram_table and self.ple_size > 0

    def at(self, layer: int) -> "Preset":
        """With one type for each kind of matrix."""
        listed = {name: getattr(self, name).split() for name in TYPES_BY_LAYER}
        return dataclasses.replace(self, **{name: types[layer % len(types)] for name, types in listed.items()})

    def spelling(self, name: str) -> str:
        """What llama.cpp's converter calls a norm of ours."""
        form = ARCHITECTURES[self.architecture].gguf
        assert form
        return {ours: theirs for theirs, ours in form.renames.items()}.get(name, name)


def _in_layers(usual: str, other: str, *layers: int) -> str:
    return " ".join(other if layer in layers else usual for layer in range(48))


def _spread(**counts: int) -> str:
    """So many layers of each type, evenly mixed."""
    places = sorted(((n + 0.5) / count, type) for type, count in counts.items() for n in range(count))
    return " ".join(type for _, type in places)


# fmt: off
TYPES_BY_LAYER = ("qkv", "gate", "o", "shared", "shared_down", "up", "down")
# The experts' types and their counts are those of ISTA's IQ3_S pack. Their order, and the others' choice, is ours.
_MIXED: dict[str, Any] = {"up": _spread(IQ2_S=20, IQ3_XXS=17, IQ3_S=10, IQ4_XS=1), "down": _spread(IQ4_NL=39, Q2_0=9),
                          "qkv": "IQ4_XS Q4_K Q5_K IQ3_S Q6_K", "gate": "Q3_K IQ4_XS Q4_K", "o": "Q4_K Q5_K Q6_K",
                          "shared": "Q4_K IQ4_XS Q6_K Q5_K Q3_K IQ3_S Q4_K",
                          "shared_down": "IQ4_NL Q8_0 Q5_0 Q4_0 Q8_0"}
# Those of Unsloth's UD-Q4_K_XL.
_Q4_XL: dict[str, Any] = {"up": _in_layers("Q4_K", "Q5_K", 2), "down": _in_layers("Q5_1", "Q8_0", 2, 4, 30, 46, 47),
                          "small": "F32", **dict.fromkeys(["embd", "out", "qkv", "gate", "o", "hc"], "Q8_0"),
                          "shared": "Q8_0", "shared_down": "Q8_0"}
_FULL: dict[str, Any] = {"vocab": 248320, "head": 256, "rope": 64, "k_heads": 16, "rank": 320, "budget": 2048,
                         "ple_row": 160, "ple_size": 200_003}  # only the n-gram table is shrunk: 0.3 GB for 28.8 GB
_Q2_PACK: dict[str, Any] = {"embd": "Q3_K", "out": "Q5_K", "qkv": "IQ4_XS", "gate": "Q3_K", "o": "Q4_K", "up": "Q2_0",
                            "down": "Q2_0", "shared": "Q4_K", "shared_down": "IQ4_NL", "hc": "BF16", "small": "BF16"}
_QWEN3: dict[str, Any] = {"vocab": 151936, "rope": 128}
_NEXT: dict[str, Any] = _FULL | {"vocab": 151936}
_QWEN4: dict[str, Any] = _FULL | {"width": 2048, "layers": 40, "heads": 16, "v_heads": 32, "index_head": 256,
                                  "ple_size": 0}
_FLASH_NEXT = Preset("qwen4exp", width=2560, layers=48, heads=24, v_heads=48, experts=512, used=10, ffn=640,
                     **_FULL, **_Q2_PACK)
PRESETS = {
    "flash-next": _FLASH_NEXT,
    "iq3": dataclasses.replace(_FLASH_NEXT, up="IQ3_S", down="IQ4_NL"),  # like the packs that people use most
    "mixed": dataclasses.replace(_FLASH_NEXT, **_MIXED),
    "q4-xl": dataclasses.replace(_FLASH_NEXT, **_Q4_XL),
    "35b": Preset("qwen35moe", width=2048, layers=40, heads=16, v_heads=32, experts=256, used=8, ffn=512, **_FULL),
    "8b": Preset("qwen3", width=4096, layers=36, heads=32, kv_heads=8, experts=0, ffn=12288, **_QWEN3),
    "30b": Preset("qwen3moe", width=2048, layers=48, heads=32, kv_heads=4, experts=128, used=8, ffn=768, **_QWEN3),
    "next-80b": Preset("qwen3next", width=2048, layers=48, heads=16, v_heads=32, experts=512, used=10, ffn=512,
                       **_NEXT),
    # Qwen4 has no GGUF form and no published sizes. These have transformers' default sizes, under Flash-Next's name.
    "qwen4": Preset("qwen4exp", experts=0, ffn=12288, index_heads=16, **_QWEN4),
    "qwen4-moe": Preset("qwen4exp", experts=512, used=10, ffn=512, index_heads=4, **_QWEN4),
    # With 4 index heads 1 block in 16 scores exactly 0, and engines break those ties differently.
    "tiny-qwen4exp": Preset("qwen4exp", ple_row=16, index_heads=8, table="F16", **_Q2_PACK),
    "tiny-qwen35moe": Preset("qwen35moe"),
    "tiny-qwen35": Preset("qwen35", experts=0),
    "tiny-qwen3next": Preset("qwen3next"),
    "tiny-qwen3moe": Preset("qwen3moe", rope=128),
    "tiny-qwen3": Preset("qwen3", rope=128, experts=0),
}
# fmt: on
