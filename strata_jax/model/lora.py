"""Low-rank adapters on the dense matrices."""

import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from strata_jax.checkpoint.contents import LowRank
from strata_jax.errors import StrataError
from strata_jax.model.decoder import Decoder
from strata_jax.model.encoder import Encoder
from strata_jax.model.linear import Linear
from strata_jax.model.points import ENCODER
from strata_jax.model.shapes import checks_shapes


class LoRA(nnx.Module):
    """`base_module(x) + scale * x @ lora_a @ lora_b`. It is `nnx.LoRA` with PEFT's scale, in full float32."""

    def __init__(self, base_module: Linear, a: Any, b: Any, scale: float) -> None:
        self.base_module = base_module
        self.lora_a = nnx.LoRAParam(a)
        self.lora_b = nnx.LoRAParam(b)
        self.scale = scale

    @property
    def sizes(self) -> dict[str, int]:
        return self.base_module.sizes

    @checks_shapes
    def __call__(self, x: Annotated[Array, "rows in"]) -> Annotated[Array, "rows out"]:
        low = jnp.matmul(x, self.lora_a[...], precision=lax.Precision.HIGHEST)
        return self.base_module(x) + jnp.matmul(self.scale * low, self.lora_b[...], precision=lax.Precision.HIGHEST)


class Site(NamedTuple):
    """Where a dense matrix is in a decoder."""

    path: str  # such as layers.3.mixer.q_proj
    tensor: str  # such as blk.3.attn_q
    owner: nnx.Module
    linear: Linear

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def occupant(self) -> Any:
        """The matrix, or the adapter around it."""
        return getattr(self.owner, self.attribute)

    def put(self, occupant: nnx.Module) -> None:
        setattr(self.owner, self.attribute, occupant)

    def adapt(self, a: Any, b: Any, scale: float) -> None:
        self.put(LoRA(self.linear, a, b, scale))


def _sites_in(module: nnx.Module, path: str, prefix: str) -> Iterator[Site]:
    for name, child in nnx.iter_children(module):
        inner = child.base_module if isinstance(child, LoRA | nnx.LoRA) else child
        if isinstance(inner, Linear):
            yield Site(f"{path}.{name}", prefix + inner.name, module, inner)
        elif isinstance(child, nnx.Module):
            yield from _sites_in(child, f"{path}.{name}", prefix)


def _encoder_sites(encoder: Encoder) -> Iterator[Site]:
    yield from _sites_in(encoder.patch_embed, "encoder.patch_embed", "")
    for number, block in enumerate(encoder.blocks):
        yield from _sites_in(block, f"encoder.blocks.{number}", f"v.blk.{number}.")
    yield from _sites_in(encoder.merger, "encoder.merger", "")


def sites(module: Decoder | Encoder, first_layer: int = 0) -> Iterator[Site]:
    """Every matrix that can take an adapter: all but the routed experts and the embedding."""
    if isinstance(module, Encoder):
        yield from _encoder_sites(module)
        return
    for number, layer in enumerate(module.layers, first_layer):
        yield from _sites_in(layer, f"layers.{number}", f"blk.{number}.")
    if module.head is not None:
        yield from _sites_in(module.head, "head", "")
    if (encoder := getattr(module, "encoder", None)) is not None:  # a whole `Model` may have one
        yield from _encoder_sites(encoder)


def _chosen(decoder: Decoder, targets: str | Iterable[str]) -> list[Site]:
    found, chosen = list(sites(decoder)), dict[str, Site]()
    for target in [targets] if isinstance(targets, str) else targets:
        in_encoder = str(target).startswith(ENCODER)
        reached = [site for site in found if site.path.startswith(ENCODER) == in_encoder]
        matching = [site for site in reached if fnmatch.fnmatchcase(f".{site.path}", f"*.{target}")]
        if not matching:
            names = {(f"{ENCODER}*." if site.path.startswith(ENCODER) else "") + site.attribute for site in found}
            raise StrataError(f"no dense matrix is called {target!r}; this model has {', '.join(sorted(names))}")
        chosen |= {site.path: site for site in matching}
    if not chosen:
        raise StrataError("name at least one matrix to adapt")
    return list(chosen.values())


def _refuse_second_adapters(chosen: Sequence[Site]) -> None:
    """Before any is added, so that a refusal leaves the model as it was."""
    for site in chosen:
        if site.occupant is not site.linear:
            raise StrataError(f"{site.path} has an adapter already")


def add_adapters(decoder: Decoder, targets: str | Iterable[str], rank: int, alpha: float, seed: int) -> list[str]:
    """They start as PEFT's do: a uniform first factor and a second of zeros, which changes nothing."""
    if not isinstance(rank, int) or rank < 1:
        raise StrataError(f"the rank must be a whole number from 1 up, not {rank!r}")
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise StrataError(f"alpha must be a positive number, not {alpha!r}")
    chosen, rng = _chosen(decoder, targets), np.random.default_rng(seed)
    _refuse_second_adapters(chosen)
    for site in chosen:
        linear = site.linear
        a = rng.uniform(-1, 1, (linear.in_features, rank)) * linear.in_features**-0.5
        factors = a.astype(np.float32), np.zeros((rank, linear.out_features), np.float32)
        a, b = jax.device_put(factors, linear.data.sharding if getattr(linear.data, "committed", False) else None)
        site.adapt(a, b, alpha / rank)
    return [site.path for site in chosen]


def attach(module: Decoder | Encoder, adapter: Mapping[str, LowRank], first_layer: int = 0) -> None:
    """Put a stored adapter on those of its matrices that the module has. Its factors may be pending."""
    for site in list(sites(module, first_layer)):
        if factors := adapter.get(site.tensor):
            site.adapt(*factors)


def is_plain_adapter(module: Any) -> bool:
    """A subclass may compute anything."""
    return type(module) in (LoRA, nnx.LoRA)


def merged_values(adapter: Any) -> Annotated[Array, "out in"]:
    """The one matrix that does what an adapter and its base do."""
    update = jnp.matmul(adapter.lora_a[...], adapter.lora_b[...], precision=lax.Precision.HIGHEST)
    return adapter.base_module.values() + getattr(adapter, "scale", 1.0) * update.T


def merge_adapters(decoder: Decoder) -> list[str]:
    adapted = [site for site in sites(decoder) if site.occupant is not site.linear]
    for site in adapted:  # before any is merged, so that a refusal leaves the model as it was
        if not is_plain_adapter(site.occupant):
            raise StrataError(f"cannot merge {site.path}: a {type(site.occupant).__name__} may not be a plain LoRA")
    for site in adapted:
        site.linear.set_values(merged_values(site.occupant))
        site.put(site.linear)
    return [site.path for site in adapted]


def adapters_of(decoder: Decoder) -> dict[str, LowRank]:
    """On the host, by their matrices' names in the checkpoint."""
    adapted = {site.tensor: site.occupant for site in sites(decoder) if site.occupant is not site.linear}
    for path, module in nnx.iter_modules(decoder):
        if isinstance(module, LoRA | nnx.LoRA) and (
            not is_plain_adapter(module) or not any(module is each for each in adapted.values())
        ):
            where = ".".join(map(str, path))
            raise StrataError(f"cannot save the adapter at {where}: PEFT has one plain LoRA directly around a matrix")
    return {
        name: LowRank(np.asarray(each.lora_a[...]), np.asarray(each.lora_b[...]), getattr(each, "scale", 1.0))
        for name, each in adapted.items()
    }
