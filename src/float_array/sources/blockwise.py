"""Lazy elementwise expressions, which are fused and evaluated one cache-sized block at a time."""

from collections.abc import Callable, Generator, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.jobs import spawn_with_backpressure
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, input_region, region_shape, relative_to, split_by_size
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
from float_array.system import CORES

# Python numbers are not wrapped, so they widen no dtype.
Operand = Source | int | float | complex

# An expression that holds more blocks than this in memory at once uses smaller blocks.
_MAX_LIVE_BLOCKS = 6

# A single compiled kernel has no intermediate results, so its blocks need not fit the CPU's cache.
_KERNEL_BLOCK_SIZE = 8 * BLOCK_SIZE

# An expression that is deeper than this was probably built by a loop in the user's code.
_MAX_SHALLOW_DEPTH = 8


class _Instruction(NamedTuple):
    """One step in evaluating an elementwise expression: read an input, or apply a function.

    The steps form a list, and later steps refer to a step's result by its position in that list,
    which is called its slot.
    """

    operand: Operand
    arguments: tuple[int, ...] | None  # the slots of its arguments, or None if it is only read
    freed_slots: list[int]  # the slots that no later instruction needs


class Blockwise(Source):
    """The lazy result of an elementwise function.

    Nested `Blockwise` operands are evaluated together, block by block, so that no intermediate
    result is ever whole in memory.
    """

    def __init__(
        self, fn: Callable[..., Any], operands: tuple[Operand, ...], shape: Shape, dtype: DType
    ) -> None:
        inputs = [x for x in operands if isinstance(x, Source)]
        self.fn, self.operands = _flatten_sums(fn, operands)
        # The cost of each input that is computed but cannot be fused, such as one behind a view.
        self._unfused: dict[int, int] = {}
        for x in inputs:
            if cost := x.hints.cost:
                self._unfused |= x._unfused if isinstance(x, Blockwise) else {id(x): cost}
        super().__init__(shape, dtype, inputs, cost=1 + sum(self._unfused.values()))
        # An estimate of the library-owned memory that this expression keeps alive.
        nested = [x.retained_bytes for x in inputs if isinstance(x, Blockwise)]
        owned_bytes = sum([x.nbytes for x in inputs if x.form == "owned"])
        self.retained_bytes: int = max(nested, default=0) + owned_bytes
        if (size := self.hints.preferred_size) > BLOCK_SIZE:
            chunks = (x.hints.preferred_chunks for x in inputs if x.shape == shape)
            self.hints = self.hints._replace(
                preferred_chunks=next(filter(None, chunks), None),
                # However large the chunks of the inputs are, there is a block for each core.
                preferred_size=max(BLOCK_SIZE, min(size, -(-prod(shape) // CORES))),
            )

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((source, input_region(region, source.shape)) for source in self.hints.remote_inputs)

    def read_into(self, region: Region, out: NDArray) -> None:
        run_reader(self.read(region, out))

    def read(self, region: Region, out: NDArray | None = None) -> ReadGenerator:
        # Fusing for every read costs less than computing one block. A cached program would refer to
        # this source, and that cycle would keep the inputs alive until a garbage collection.
        program, peak_live = _fuse(self)
        shrunk = BLOCK_SIZE * _MAX_LIVE_BLOCKS // max(peak_live, _MAX_LIVE_BLOCKS)
        block_size = max(BLOCK_SIZE // 64, shrunk)
        if self._is_single_kernel():
            block_size = _KERNEL_BLOCK_SIZE
        if out is None and prod(region_shape(region)) <= block_size:
            return (yield from _run(program, region, {}, region))
        # Inputs that are slow to read in small blocks are read for many blocks at once.
        slow = {
            slot: x
            for slot, (x, arguments, _) in enumerate(program)
            if arguments is None and isinstance(x, Source) and x.hints.preferred_size > BLOCK_SIZE
        }
        itemsizes = sum(source.dtype.itemsize for source in slow.values())
        if out is None:
            out = np.empty(region_shape(region), self.dtype)
        for part in split_by_size(region, max(block_size, MAX_BLOCK_BYTES // max(1, itemsizes))):
            preloaded = {}
            if prod(region_shape(part)) > block_size:
                for slot, source in slow.items():
                    preloaded[slot] = yield source, input_region(part, source.shape)
            for block in split_by_size(part, block_size):
                target = out[relative_to(block, region)]
                values = yield from _run(program, block, preloaded, part, target)
                if values is not target:
                    copy_into(target, values)
                del values  # so that the next block reuses its memory, which is in the cache
        return out

    def _is_single_kernel(self) -> bool:
        """Return whether this expression is just one call of a C kernel on contiguous ndarrays."""
        is_kernel = isinstance(self.fn, OutKernel)
        return is_kernel and all(map(_is_contiguous, self.operands)) and compiled() is not None

    def compute(self, arguments: list[Any], region: Region, out: NDArray | None) -> NDArray:
        """Apply the elementwise function to `arguments`, its operands' values in `region`.

        If the function accepts `out=`, the result is written to `out`. Otherwise `out` is ignored.
        """
        shape = region_shape(input_region(region, self.shape))
        if shape and isinstance(self.fn, OutKernel):
            return self.fn(*arguments, out=out)
        if not shape:  # arithmetic on 0-d arrays gives scalars, which much NumPy code rejects
            arguments = [x[None] if isinstance(x, np.ndarray) else x for x in arguments]
            return cast_block(elementwise(self.fn, arguments, (1,)), self.dtype).reshape(())
        return cast_block(elementwise(self.fn, arguments, shape), self.dtype)


def _is_contiguous(x: Operand) -> bool:
    return isinstance(x, Source) and x.cached is not None and x.cached.flags.c_contiguous


def _flatten_sums(
    fn: Callable[..., Any], operands: tuple[Operand, ...]
) -> tuple[Callable[..., Any], tuple[Operand, ...]]:
    """Merge nested weighted sums into one sum, wherever that does not change the rounding."""
    if not isinstance(fn, Linear):
        return fn, operands
    terms: list[tuple[float, Operand]] = []
    for factor, x in zip(fn.factors, operands, strict=True):
        # Only the first operand may add several terms, or the order of additions would change. The
        # number is limited because a sum holds a block of every term in memory.
        max_terms = 0 if abs(factor) != 1 else 1 if terms else _MAX_LIVE_BLOCKS - 2
        if isinstance(x, Blockwise) and isinstance(x.fn, Linear) and len(x.operands) <= max_terms:
            terms += [(factor * p, y) for p, y in zip(x.fn.factors, x.operands, strict=True)]
        else:
            terms.append((factor, x))
    return Linear.of(*[p for p, _ in terms]), tuple([x for _, x in terms])


def elementwise(fn: Callable[..., Any], arguments: list[Any], shape: Shape) -> NDArray:
    """Return `fn(*arguments)`, and raise ShapeError unless the result has `shape`."""
    values = np.asarray(fn(*arguments))
    if values.shape != shape:
        raise ShapeError(
            f"{getattr(fn, '__name__', 'The function')}() gave shape {values.shape} for "
            f"a block of shape {shape}. blockwise() is for elementwise functions."
        )
    return values


def _fuse(root: Blockwise) -> tuple[list[_Instruction], int]:
    """Turn an expression into a list of instructions, in which a shared input appears once.

    Also returns the largest number of blocks that the instructions hold in memory at one time.
    """
    program: list[_Instruction] = []
    slots: dict[int, int] = {}
    last_use: dict[int, int] = {}
    stack: list[Operand] = [root]
    while stack:
        node = stack[-1]
        arguments = None
        if isinstance(node, Blockwise) and id(node) not in slots:
            if todo := [x for x in node.operands if id(x) not in slots]:
                # Evaluate the deepest operand first, so that the others are not held meanwhile.
                stack += sorted(todo, key=lambda x: x.hints.depth if isinstance(x, Source) else 0)
                continue
            arguments = tuple([slots[id(x)] for x in node.operands])
            last_use.update(dict.fromkeys(arguments, len(program)))
        if slots.setdefault(id(stack.pop()), len(program)) == len(program):
            program.append(_Instruction(node, arguments, []))
    for slot, position in last_use.items():
        program[position].freed_slots.append(slot)
    peak_live = live = 0
    for instruction in program:
        peak_live = max(peak_live, live + 1)
        live += 1 - len(instruction.freed_slots)
    return program, peak_live


def _run(
    program: list[_Instruction],
    block: Region,
    preloaded: dict[int, NDArray],
    outer: Region,
    out: NDArray | None = None,
) -> Generator[tuple[Source, Region], NDArray, NDArray]:
    """Evaluate an elementwise expression, the steps in `program`, for the region `block`.

    This generator yields each `(source, region)` that it needs, and is sent the values. `preloaded`
    has the inputs that were already read for the larger region `outer`, by their position in
    `program`. The last step writes to `out` if it can.
    """
    slots: list[Any] = []
    for slot, (operand, arguments, freed_slots) in enumerate(program):
        if not isinstance(operand, Source):
            slots.append(operand)
            continue
        if arguments is not None:
            assert isinstance(operand, Blockwise)
            target = out if slot == len(program) - 1 else None
            values = operand.compute([slots[i] for i in arguments], block, target)
            if values is target:
                break
        elif operand.cached is not None:  # a fast path, which skips the generator protocol
            values = slice_region(operand.cached, input_region(block, operand.shape))
        elif slot in preloaded:
            wanted, loaded = input_region(block, operand.shape), input_region(outer, operand.shape)
            values = preloaded[slot][relative_to(wanted, loaded)]
        else:
            values = yield operand, input_region(block, operand.shape)
        if values.flags.writeable:
            # A function that wrote to its argument would change the input of other functions.
            values = values.view()
            values.flags.writeable = False
        slots.append(values)
        for i in freed_slots:
            slots[i] = None
    return values


def compute_blockwise(
    fn: Callable[..., Any], operands: list[Operand], shape: Shape, dtype: DType
) -> Source:
    """Return a lazy, chunked source for `fn(*operands)`. The operands must be frozen.

    The result takes the smallest `max_chunk_size` among the operands that have the result's shape.
    If the expression has become too expensive to keep lazy, it is computed in the background.
    """
    sources = [x for x in operands if isinstance(x, Source) and x.shape == shape]
    max_chunk_size = min([x.max_chunk_size for x in sources if x.max_chunk_size], default=None)
    resolved = [x.resolve_nowait() if isinstance(x, Source) else x for x in operands]
    if prod(shape) > BLOCK_SIZE:  # every block would download a broadcast operand again
        for i, x in enumerate(resolved):
            if isinstance(x, Source) and x.shape != shape:
                resolved[i] = cache_if_remote(x)
    new = Blockwise(fn, tuple(resolved), shape, dtype)
    source: Source = new
    # In a loop, `x = x + x.T` doubles the work in every iteration, and a running mean keeps one
    # more array alive in every iteration. Computing the result now stops that growth.
    if new.hints.depth > _MAX_SHALLOW_DEPTH and (
        new.hints.cost > new.hints.depth
        or new.retained_bytes > max(_MAX_SHALLOW_DEPTH * new.nbytes, MAX_BLOCK_BYTES)
    ):
        cell = spawn_with_backpressure(persist_source, new, after=new.pending)
        source = Pending(cell, shape, dtype)
    source.max_chunk_size = max_chunk_size
    return as_chunked(source, max_chunk_size)
