"""A pytree as one array of words, since each array that crosses between host and device has a fixed price."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.mailbox import padded_size


@dataclass(frozen=True)
class Packing[T]:
    """The leaves lie one after another. Each is whole words, of a type of 1, 2 or 4 bytes."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: T) -> "Packing[T]":
        """From anything that has the shapes and types."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))

    @functools.cached_property
    def _spans(self) -> list[slice]:
        edges = itertools.accumulate((leaf.size * leaf.dtype.itemsize // 4 for leaf in self.leaves), initial=0)
        return [slice(*each) for each in itertools.pairwise(edges)]

    @property
    def size(self) -> int:
        return padded_size(self._spans[-1].stop)

    def pack(self, tree: T) -> Array:
        """In a program."""
        assert Packing.of(tree) == self, f"{Packing.of(tree)} is not {self}"

        def words(leaf: Array) -> Array:
            grouped = leaf if leaf.dtype.itemsize == 4 else leaf.reshape(-1, 4 // leaf.dtype.itemsize)
            return lax.bitcast_convert_type(grouped, jnp.int32).reshape(-1)

        padding = jnp.zeros(self.size - self._spans[-1].stop, jnp.int32)
        return jnp.concatenate([*map(words, jax.tree.leaves(tree)), padding])

    def unpack(self, words: Array) -> T:
        """In a program."""
        return self.structure.unflatten(
            lax.bitcast_convert_type(words[span], leaf.dtype).reshape(leaf.shape)
            for span, leaf in zip(self._spans, self.leaves, strict=True)
        )

    def view(self, words: np.ndarray) -> Any:
        """On the host: the tree with NumPy leaves, through which the words can also be written."""
        return self.structure.unflatten(
            words[span].view(leaf.dtype).reshape(leaf.shape)
            for span, leaf in zip(self._spans, self.leaves, strict=True)
        )
