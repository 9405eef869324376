"""Shapes in signatures, such as `x: Annotated[Array, "rows width"]`, checked while a method is traced."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, cast

from strata_jax.errors import StrataError


def _named_axes(annotation: Any, value: Any) -> Iterator[tuple[list[str], tuple[int, ...]]]:
    if typing.get_origin(annotation) is tuple:
        for part in zip(typing.get_args(annotation), value, strict=True):
            yield from _named_axes(*part)
    elif typing.get_origin(annotation) is Annotated and value is not None:
        yield annotation.__metadata__[0].split(), tuple(value.shape)


def checks_shapes[Method: Callable[..., Any]](method: Method) -> Method:
    """A name is one size throughout a call. The module's `sizes` gives those that are known beforehand."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        sizes = dict(self.sizes)

        def check(name: str, annotation: Any, value: Any) -> None:
            for axes, shape in _named_axes(annotation, value):
                wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
                if len(axes) != len(shape) or tuple(map(sizes.setdefault, axes, shape)) != shape:
                    raise StrataError(f"{method.__qualname__}: {name} has shape {list(shape)}, not [{wanted}]")

        for name, value in signature.bind(self, *arguments, **keywords).arguments.items():
            check(name, signature.parameters[name].annotation, value)
        result = method(self, *arguments, **keywords)
        check("the result", signature.return_annotation, result)
        return result

    return cast(Method, checked)
