"""Views as steps, which can be checked now and applied when there are values to apply them to."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from float_array.kernels.dtypes import NDArray, Shape

T = TypeVar("T")

Step: TypeAlias = Callable[[NDArray, Any], NDArray]
INDEX: Step = operator.getitem
RESHAPE: Step = np.ndarray.reshape
TRANSPOSE: Step = np.ndarray.transpose

_BASIC = frozenset({int, slice, type(None), type(...)})


def basic_key(key: Any) -> Any:
    """`key` in a form for which NumPy gives a view, never a scalar or a copy."""
    parts = key if type(key) is tuple else (key,)
    for part in parts:
        if type(part) not in _BASIC:
            parts = tuple(p if type(p) in _BASIC else _position(p) for p in parts)
            break
    return parts if ... in parts else (*parts, ...)


def _position(part: Any) -> int:
    if not isinstance(part, bool | np.bool_) and not getattr(part, "ndim", 0):
        try:
            return operator.index(part)
        except TypeError:
            pass
    raise IndexError(
        f"A view takes integers, slices, None and ..., not {type(part).__name__}. "
        "For NumPy's other kinds of index, which copy, use x.data()[key]."
    )


@lru_cache(maxsize=1024)
def outline(shape: Shape) -> NDArray:
    """An ndarray of that shape with no memory: NumPy checks a step on it, and gives the shape."""
    return np.ndarray(shape, np.uint8, b"\0", strides=(0,) * len(shape))


class Trail(Generic[T]):
    """A step that has been taken from `parent`, or from the array itself, and not yet applied."""

    __slots__ = ("link", "value")

    def __init__(self, parent: "Trail[T] | None", step: Step, argument: Any) -> None:
        self.link: tuple[Trail[T] | None, Step, Any] | None = (parent, step, argument)
        self.value: T

    def follow(self, start: T, apply: Callable[[T, Step, Any], T], *, remember: bool) -> T:
        """Apply the steps to `start`, without recursion. If remembered, each is applied once."""
        steps = []
        trail: Trail[T] | None = self
        while trail is not None:
            link = trail.link
            if link is None:
                start = trail.value
                break
            steps.append((trail, link[1], link[2]))
            trail = link[0]
        for taken, step, argument in reversed(steps):
            start = apply(start, step, argument)
            if remember:
                taken.value, taken.link = start, None
        return start
