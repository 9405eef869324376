"""A user's function, traced once so that it can become part of the engine's programs."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from strata_jax.errors import StrataError


@dataclass(frozen=True)
class _Code:
    """Equal for functions that compute the same, so a new lambda of the same text selects no new program."""

    digest: str
    output_structure: Any
    run: Callable[..., list[Array]] = field(compare=False, repr=False)  # takes the constants and the flat arguments


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """The arrays that the function closed over are its leaves, so other values of them compile nothing."""

    constants: list[Array]
    code: _Code = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], what: str, *arguments: Any) -> "Traced":
        """`arguments` give shapes and types. `what` names the function in an error."""
        try:
            # JAX would remember its first trace of the function itself, and miss a variable that has changed since.
            closed, output = jax.make_jaxpr(lambda *each: function(*each), return_shape=True)(*arguments)
        except StrataError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise StrataError(f"{what} failed when JAX traced it: {type(error).__name__}: {cause}") from error
        constants = [each if isinstance(each, jax.Array) else np.array(each) for each in closed.consts]
        inputs = constants, jax.tree.leaves(arguments)
        opened = jax.make_jaxpr(lambda constants, flat: jax.core.eval_jaxpr(closed.jaxpr, constants, *flat))(*inputs)
        run = jaxpr_as_fun(opened)
        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in jax.tree.leaves(inputs)]
        text = jax.jit(run, keep_unused=True).lower(*shapes).as_text()
        if opened.effects or "_callback" in text:  # the host may be what the step is waiting for
            raise StrataError(f"{what} runs inside the step, so it cannot print, call Python or change an array")
        digest = hashlib.sha256(text.encode()).hexdigest()
        return cls(constants, _Code(digest, jax.tree.structure(output), run))  # type: ignore[arg-type]

    def __call__(self, *arguments: Any) -> Any:
        return self.code.output_structure.unflatten(self.code.run(*self.constants, *jax.tree.leaves(arguments)))
