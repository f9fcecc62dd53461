"""Elementwise functions, fused, and run a cache-sized block at a time."""

from collections.abc import Callable, Generator, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.backpressure import spawn_with_backpressure
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, part_of, region_shape, relative_to, split_by_size
from float_array.errors import ShapeError
from float_array.kernels.casts import cast_block
from float_array.kernels.copy import copy_into
from float_array.kernels.native.bindings import OutKernel
from float_array.kernels.native.loader import compiled
from float_array.kernels.sums import Linear
from float_array.sources.base import (
    BLOCK_SIZE,
    MAX_BLOCK_BYTES,
    ReadGenerator,
    Source,
    run_reader,
    slice_region,
)
from float_array.sources.cached import cache_if_remote
from float_array.sources.materialize import persist_source
from float_array.sources.pending import Pending, as_chunked
from float_array.system.process import CORES

Operand = Source | int | float | complex  # a Python number stays one, so that it widens no dtype

# An expression that holds more blocks than this at once works in smaller ones.
_MOST_BLOCKS = 6

# A compiled loop from memory to memory holds nothing, so its blocks need not fit the cache.
_LONE_BLOCK = 8 * BLOCK_SIZE

# A graph that is deeper than this comes from a loop.
_SHALLOW = 8


class _Instruction(NamedTuple):
    """One distinct source of a fused expression. Its values go in the slot of its position."""

    operand: Operand
    arguments: tuple[int, ...] | None  # slots; None if it is read, not computed here
    finished: list[int]  # slots that are needed no longer after it


class Blockwise(Source):
    def __init__(
        self, fn: Callable[..., Any], operands: tuple[Operand, ...], shape: Shape, dtype: DType
    ) -> None:
        inputs = [x for x in operands if isinstance(x, Source)]
        self.fn, self.operands = _one_sum(fn, operands)
        # Inputs that are computed but not fused with it, as one behind a view is.
        self._unfused: dict[int, int] = {}
        for x in inputs:
            if cost := x.hints.cost:
                self._unfused |= x._unfused if isinstance(x, Blockwise) else {id(x): cost}
        super().__init__(shape, dtype, inputs, cost=1 + sum(self._unfused.values()))
        # About how much memory of ours it keeps alive.
        self.held: int = max([x.held for x in inputs if isinstance(x, Blockwise)], default=0)
        self.held += sum([x.nbytes for x in inputs if x.form == "owned"])
        if (size := self.hints.preferred_size) > BLOCK_SIZE:
            chunks = (x.hints.preferred_chunks for x in inputs if x.shape == shape)
            self.hints = self.hints._replace(
                preferred_chunks=next(filter(None, chunks), None),
                # However large the chunks of the inputs are, there is a block for each core.
                preferred_size=max(BLOCK_SIZE, min(size, -(-prod(shape) // CORES))),
            )

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((source, part_of(region, source.shape)) for source in self.hints.remote_inputs)

    def read_into(self, region: Region, out: NDArray) -> None:
        run_reader(self.read(region, out))

    def read(self, region: Region, out: NDArray | None = None) -> ReadGenerator:
        # Fused anew each time, which costs less than one block. A program that was kept would refer
        # to this source, and the cycle would hold its inputs until the collector ran.
        program, width = _fuse(self)
        block_size = max(BLOCK_SIZE // 64, BLOCK_SIZE * _MOST_BLOCKS // max(width, _MOST_BLOCKS))
        if self._is_lone_loop():
            block_size = _LONE_BLOCK
        if out is None and prod(region_shape(region)) <= block_size:
            return (yield from _run(program, region, {}, region))
        # Inputs that are slow to read in small boxes are read for many blocks at once.
        slow = {
            slot: x
            for slot, (x, arguments, _) in enumerate(program)
            if arguments is None and isinstance(x, Source) and x.hints.preferred_size > BLOCK_SIZE
        }
        itemsizes = sum(source.dtype.itemsize for source in slow.values())
        if out is None:
            out = np.empty(region_shape(region), self.dtype)
        for part in split_by_size(region, max(block_size, MAX_BLOCK_BYTES // max(1, itemsizes))):
            wide = {}
            if prod(region_shape(part)) > block_size:
                for slot, source in slow.items():
                    wide[slot] = yield source, part_of(part, source.shape)
            for block in split_by_size(part, block_size):
                room = out[relative_to(block, region)]
                values = yield from _run(program, block, wide, part, room)
                if values is not room:
                    copy_into(room, values)
                del values  # so that the next block reuses its memory, which is in the cache
        return out

    def _is_lone_loop(self) -> bool:
        return (
            isinstance(self.fn, OutKernel)
            and all(_lies_in_order(x) for x in self.operands)
            and compiled() is not None
        )

    def compute(self, arguments: list[Any], region: Region, out: NDArray | None) -> NDArray:
        """The values of a block: in `out` if the function can put them there, else anywhere."""
        shape = region_shape(part_of(region, self.shape))
        if shape and isinstance(self.fn, OutKernel):
            return self.fn(*arguments, out=out)
        if not shape:  # arithmetic on 0-d arrays gives scalars, which much NumPy code cannot take
            arguments = [x[None] if isinstance(x, np.ndarray) else x for x in arguments]
            return cast_block(elementwise(self.fn, arguments, (1,)), self.dtype).reshape(())
        return cast_block(elementwise(self.fn, arguments, shape), self.dtype)


def _lies_in_order(x: Operand) -> bool:
    return isinstance(x, Source) and x.cached is not None and x.cached.flags.c_contiguous


def _one_sum(
    fn: Callable[..., Any], operands: tuple[Operand, ...]
) -> tuple[Callable[..., Any], tuple[Operand, ...]]:
    """A sum of sums as one, as far as that leaves each rounding where it was."""
    if not isinstance(fn, Linear):
        return fn, operands
    terms: list[tuple[float, Operand]] = []
    for factor, x in zip(fn.factors, operands, strict=True):
        # Only the first may bring several terms, and a step holds all of its terms at once.
        most = 0 if abs(factor) != 1 else 1 if terms else _MOST_BLOCKS - 2
        if isinstance(x, Blockwise) and isinstance(x.fn, Linear) and len(x.operands) <= most:
            terms += [(factor * p, y) for p, y in zip(x.fn.factors, x.operands, strict=True)]
        else:
            terms.append((factor, x))
    return Linear.of(*[p for p, _ in terms]), tuple([x for _, x in terms])


def elementwise(fn: Callable[..., Any], arguments: list[Any], shape: Shape) -> NDArray:
    values = np.asarray(fn(*arguments))
    if values.shape != shape:
        raise ShapeError(
            f"{getattr(fn, '__name__', 'The function')}() gave shape {values.shape} for "
            f"a block of shape {shape}. blockwise() is for elementwise functions."
        )
    return values


def _fuse(root: Blockwise) -> tuple[list[_Instruction], int]:
    """The expression as a list, in which a shared input appears once, and the most slots in use."""
    steps: list[_Instruction] = []
    slots: dict[int, int] = {}
    last_use: dict[int, int] = {}
    stack: list[Operand] = [root]
    while stack:
        node = stack[-1]
        arguments = None
        if isinstance(node, Blockwise) and id(node) not in slots:
            unmet = [x for x in node.operands if id(x) not in slots]
            if unmet:
                # The deepest goes first, so that the others are not held all the way down a chain.
                stack += sorted(unmet, key=lambda x: x.hints.depth if isinstance(x, Source) else 0)
                continue
            arguments = tuple([slots[id(x)] for x in node.operands])
            last_use.update(dict.fromkeys(arguments, len(steps)))
        if slots.setdefault(id(stack.pop()), len(steps)) == len(steps):
            steps.append(_Instruction(node, arguments, []))
    for slot, position in last_use.items():
        steps[position].finished.append(slot)
    width = held = 0
    for step in steps:
        width = max(width, held + 1)
        held += 1 - len(step.finished)
    return steps, width


def _run(
    program: list[_Instruction],
    block: Region,
    wide: dict[int, NDArray],
    outer: Region,
    out: NDArray | None = None,
) -> Generator[tuple[Source, Region], NDArray, NDArray]:
    slots: list[Any] = []
    for slot, (operand, arguments, finished) in enumerate(program):
        if not isinstance(operand, Source):
            slots.append(operand)
            continue
        if arguments is not None:
            assert isinstance(operand, Blockwise)
            room = out if slot == len(program) - 1 else None
            values = operand.compute([slots[i] for i in arguments], block, room)
            if values is room:
                break
        elif operand.cached is not None:  # a fast path, which skips the generator protocol
            values = slice_region(operand.cached, part_of(block, operand.shape))
        elif slot in wide:
            shape = operand.shape
            values = wide[slot][relative_to(part_of(block, shape), part_of(outer, shape))]
        else:
            values = yield operand, part_of(block, operand.shape)
        if values.flags.writeable:
            # A function that wrote to its argument would change what the next one sees.
            values = values.view()
            values.flags.writeable = False
        slots.append(values)
        for i in finished:
            slots[i] = None
    return values


def compute_blockwise(
    fn: Callable[..., Any], operands: list[Operand], shape: Shape, dtype: DType
) -> Source:
    """`fn(*operands)`, of frozen ones. It has the smallest budget of those that have its shape."""
    sources = [x for x in operands if isinstance(x, Source) and x.shape == shape]
    budget = min([x.max_chunk_size for x in sources if x.max_chunk_size], default=None)
    resolved = [x.resolve_nowait() if isinstance(x, Source) else x for x in operands]
    if prod(shape) > BLOCK_SIZE:  # every block would download a broadcast operand again
        for i, x in enumerate(resolved):
            if isinstance(x, Source) and x.shape != shape:
                resolved[i] = cache_if_remote(x)
    source: Source
    source = new = Blockwise(fn, tuple(resolved), shape, dtype)
    # Each round of `x = x + x.T` doubles the work, and each of a running mean keeps one more copy.
    if new.hints.depth > _SHALLOW and (
        new.hints.cost > new.hints.depth or new.held > max(_SHALLOW * new.nbytes, MAX_BLOCK_BYTES)
    ):
        cell = spawn_with_backpressure(persist_source, new, after=new.pending)
        source = Pending(cell, shape, dtype)
    source.max_chunk_size = budget
    return as_chunked(source, budget)
