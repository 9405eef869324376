"""Shapes in signatures, such as `x: Annotated[Array, "rows width"]`, checked while a method is traced."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, cast

import chex

from strata_jax.errors import StrataError


def _named_axes(annotation: Any, value: Any) -> Iterator[tuple[list[str], Any]]:
    if typing.get_origin(annotation) is tuple:
        for part in zip(typing.get_args(annotation), value, strict=True):
            yield from _named_axes(*part)
    elif typing.get_origin(annotation) is Annotated and value is not None:
        yield annotation.__metadata__[0].split(), value


def checks_shapes[Method: Callable[..., Any]](method: Method) -> Method:
    """A name is one size throughout a call. The module's `sizes` gives those that are known beforehand."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        sizes = dict(self.sizes)

        def check(name: str, annotation: Any, value: Any) -> None:
            for axes, array in _named_axes(annotation, value):
                try:
                    chex.assert_shape([array], [[sizes.get(axis) for axis in axes]])
                except AssertionError:
                    wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
                    problem = f"{name} has shape {list(array.shape)}, not [{wanted}]"
                    raise StrataError(f"{method.__qualname__}: {problem}") from None
                sizes.update(zip(axes, array.shape, strict=True))

        for name, value in signature.bind(self, *arguments, **keywords).arguments.items():
            check(name, signature.parameters[name].annotation, value)
        result = method(self, *arguments, **keywords)
        check("the result", signature.return_annotation, result)
        return result

    return cast(Method, checked)
