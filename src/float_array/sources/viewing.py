"""Taking a view. Selections merge into one, and so do reshapes."""

from typing import Any

import numpy as np

from float_array.sources.reshaped import Reshaped
from float_array.sources.selected import Axes, Picks, Selected
from float_array.sources.source import (
    InMemory,
    Source,
)
from float_array.sources.steps import INDEX, RESHAPE, Step, basic_key, outline


def take_step(source: Source, step: Step, argument: Any) -> Source:
    """A view of `source`, for a step that is known to be valid."""
    if (view := source.view(step, argument)) is not None:
        return view
    shape = step(outline(source.shape), argument).shape
    if 0 in shape:
        empty = InMemory(np.empty(shape, source.dtype))
        empty.pending = source.pending
        return empty
    if step is RESHAPE:
        if isinstance(source, Reshaped) and source.kept is None:
            source = source.source
        return source if shape == source.shape else Reshaped(source, shape)
    axes: Axes
    if isinstance(source, Selected) and source.kept is None:
        picks, axes, source = source.picks, source.axes, source.source
    else:
        picks, axes = tuple(map(range, source.shape)), tuple(range(len(source.shape)))
    if step is INDEX:
        picks, axes = _index(picks, axes, basic_key(argument))
    else:
        axes = axes[::-1] if argument is None else tuple(axes[i] for i in argument)
    return Selected(source, picks, axes)


def _index(old_picks: Picks, old_axes: Axes, key: tuple[Any, ...]) -> tuple[Picks, Axes]:
    gap = key.index(...)
    missing = len(old_axes) - sum(part is not None for part in key) + 1
    picks, left = list(old_picks), iter(old_axes)
    axes: list[int | None] = []
    for part in (*key[:gap], *[slice(None)] * missing, *key[gap + 1 :]):
        axis = None if part is None else next(left)
        if not isinstance(part, int):
            axes.append(axis)
        if axis is not None:
            picked = picks[axis][part]
            picks[axis] = range(picked, picked + 1) if isinstance(picked, int) else picked
    return tuple(picks), tuple(axes)
