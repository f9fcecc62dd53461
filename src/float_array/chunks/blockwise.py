"""Elementwise functions, fused, and run a cache-sized block at a time."""

from collections.abc import Callable, Generator, Hashable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from float_array.arrays.convert import asarray
from float_array.arrays.dtypes import DType, NDArray, Shape, as_dtype
from float_array.chunks.array import ChunkedFloatArray, source_of
from float_array.chunks.layout import Region, extent, split, within
from float_array.chunks.source import BLOCK, Reading, Source
from float_array.errors import ShapeError

Operand = Source | int | float | complex  # a Python number stays one, so that it widens no dtype


class _Step(NamedTuple):
    """One distinct source of a fused expression. Its values go in the slot of its position."""

    operand: Operand
    arguments: tuple[int, ...] | None  # slots; None if it is read, not computed here
    finished: list[int]  # slots that are needed no longer after it


class Blockwise(Source):
    def __init__(
        self, fn: Callable[..., Any], operands: tuple[Operand, ...], shape: Shape, dtype: DType
    ) -> None:
        super().__init__(shape, dtype, [x for x in operands if isinstance(x, Source)])
        self.fn, self.operands = fn, operands
        self._program: list[_Step] | None = None

    def read(self, region: Region) -> Reading:
        if self._program is None:
            self._program = _fuse(self)
        if prod(extent(region)) <= BLOCK:
            return (yield from _run(self._program, region, {}, region))
        # An input that is slow to read in small boxes is read once for the whole region.
        wide = {}
        for slot, (source, arguments, _) in enumerate(self._program):
            if arguments is None and isinstance(source, Source) and source.piece > BLOCK:
                wide[slot] = yield source, _broadcast_from(region, source.shape)
        out = np.empty(extent(region), self.dtype)
        for block in split(region, BLOCK):
            out[within(block, region)] = yield from _run(self._program, block, wide, region)
        return out

    def compute(self, arguments: list[Any], region: Region) -> NDArray:
        values = np.asarray(self.fn(*arguments))
        shape = extent(_broadcast_from(region, self.shape))
        if values.shape != shape:
            raise ShapeError(
                f"{getattr(self.fn, '__name__', 'The function')}() gave shape {values.shape} for "
                f"a block of shape {shape}. blockwise() is for elementwise functions."
            )
        return values.astype(self.dtype, copy=False)


def _fuse(root: Blockwise) -> list[_Step]:
    """The expression beneath `root` as a list, in which a shared input appears once."""
    steps: list[_Step] = []
    slots: dict[Hashable, int] = {}
    last_use: dict[int, int] = {}
    stack: list[Operand] = [root]
    while stack:
        node = stack[-1]
        arguments = None
        if isinstance(node, Blockwise) and id(node) not in slots:
            # Computed inputs go first, so that plain ones are not held all the way down a chain.
            unmet = [x for x in node.operands if id(x) not in slots]
            if unmet:
                stack += sorted(unmet, key=lambda x: isinstance(x, Blockwise))
                continue
            arguments = tuple(slots[id(x)] for x in node.operands)
            last_use.update(dict.fromkeys(arguments, len(steps)))
        if slots.setdefault(id(stack.pop()), len(steps)) == len(steps):
            steps.append(_Step(node, arguments, []))
    for slot, position in last_use.items():
        steps[position].finished.append(slot)
    return steps


def _run(
    program: list[_Step], block: Region, wide: dict[int, NDArray], outer: Region
) -> Generator[tuple[Source, Region], NDArray, NDArray]:
    slots: list[Any] = []
    for slot, (operand, arguments, finished) in enumerate(program):
        if not isinstance(operand, Source):
            slots.append(operand)
            continue
        if arguments is not None:
            assert isinstance(operand, Blockwise)
            values = operand.compute([slots[i] for i in arguments], block)
        elif slot in wide:
            shape = operand.shape
            values = wide[slot][
                within(_broadcast_from(block, shape), _broadcast_from(outer, shape))
            ]
        else:
            values = yield operand, _broadcast_from(block, operand.shape)
        # A function that wrote to its argument would change what the next one sees.
        values = values.view()
        values.flags.writeable = False
        slots.append(values)
        for i in finished:
            slots[i] = None
    return values


def _broadcast_from(region: Region, shape: Shape) -> Region:
    """The part of an input of `shape` that is broadcast to `region`."""
    region = region[len(region) - len(shape) :]
    if 1 not in shape:
        return region
    return tuple([slice(0, 1) if n == 1 else part for part, n in zip(region, shape, strict=True)])


def blockwise(fn: Callable[..., Any], *arrays: Any, dtype: Any = None) -> ChunkedFloatArray:
    """The lazy array `fn(*arrays)`, for an elementwise `fn` of ndarrays. The inputs broadcast.

    It snapshots what is not frozen, and never waits. `fn` runs on several threads, a block at a
    time, fused with the `blockwise` calls beneath it. Its results are cast to `dtype`; without
    one, it is called once now on arrays of a single 1, to learn what it gives.
    """
    operands: list[Operand] = []
    sources: dict[int, Source] = {}
    for x in arrays:
        if type(x) in (bool, int, float, complex):
            operands.append(x)
        else:
            if id(x) not in sources:
                sources[id(x)] = source_of(asarray(x).snapshot())
            operands.append(sources[id(x)])
    if not sources:
        raise ShapeError("blockwise() needs at least one array. For none, use from_chunks().")
    shapes = [source.shape for source in sources.values()]
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"Shapes {', '.join(map(str, shapes))} do not broadcast.") from None
    if dtype is None:
        samples = [np.ones((1,), x.dtype) if isinstance(x, Source) else x for x in operands]
        with np.errstate(all="ignore"):
            dtype = np.asarray(fn(*samples)).dtype
    budgets = [x._budget for x in arrays if isinstance(x, ChunkedFloatArray) and x.shape == shape]
    source = Blockwise(fn, tuple(operands), shape, as_dtype(dtype))
    return ChunkedFloatArray(source, min(budgets, default=None))
