"""How a shape is cut into chunks."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from float_array._runtime.imports import stable_path
from float_array.base.dtypes import Shape
from float_array.base.regions import (
    DEFAULT_MAX_CHUNK_SIZE,
    Region,
    chunk_shape_of,
    flat_position,
    full_region,
    grid_of,
    split_by_grid,
)
from float_array.base.spec import as_shape
from float_array.errors import ShapeError


@stable_path
@dataclass(frozen=True, init=False)
class ChunkLayout:
    """A shape cut into chunks of at most `max_chunk_size` elements.

    Whole dimensions are taken from the last one backwards while the budget allows. So a chunk is
    both a box and one contiguous run in C order.
    """

    shape: Shape
    chunk_shape: Shape

    def __init__(self, shape: Any, max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE) -> None:
        budget = check_max_chunk_size(max_chunk_size) or DEFAULT_MAX_CHUNK_SIZE
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "chunk_shape", chunk_shape_of(self.shape, budget))

    @property
    def chunk_grid(self) -> Shape:
        """The number of chunks along each axis."""
        return grid_of(self.shape, self.chunk_shape)

    @property
    def chunk_size(self) -> int:
        return prod(self.chunk_shape)

    @property
    def num_chunks(self) -> int:
        return prod(self.chunk_grid)

    def flat_index(self, *index: int) -> int:
        """An element's position in C order. Raises IndexError."""
        return flat_position(self._checked(index), self.shape)

    def flat_chunk_index(self, *index: int) -> int:
        """The position, in C order, of the chunk that holds an element. Raises IndexError."""
        cell = [i // size for i, size in zip(self._checked(index), self.chunk_shape, strict=True)]
        return flat_position(cell, self.chunk_grid)

    def regions(self) -> Iterator[Region]:
        """Each chunk as a tuple of slices, in C order."""
        return split_by_grid(full_region(self.shape), self.chunk_shape)

    def _checked(self, index: Sequence[int]) -> list[int]:
        if len(index) != len(self.shape):
            raise IndexError(
                f"Shape {self.shape} takes {len(self.shape)} indices, not {len(index)}."
            )
        if not all(0 <= i < size for i, size in zip(index, self.shape, strict=True)):
            raise IndexError(f"Index {tuple(index)} is outside shape {self.shape}.")
        return [operator.index(i) for i in index]


def check_max_chunk_size(max_chunk_size: int | None) -> int | None:
    budget = None if max_chunk_size is None else operator.index(max_chunk_size)
    if budget is not None and budget < 1:
        raise ShapeError(f"max_chunk_size counts elements and is at least 1, not {budget}.")
    return budget
