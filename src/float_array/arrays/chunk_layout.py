"""`ChunkLayout` describes how an array's shape is divided into chunks."""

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
    """The division of a shape into chunks of at most `max_chunk_size` elements.

    A chunk covers whole axes, starting from the last axis, for as long as they fit within the
    limit. So each chunk is a rectangular region that is also contiguous in C order.

    Args:
        shape: The shape of the whole array.
        max_chunk_size: The most elements in one chunk.

    Attributes:
        shape: The shape of the whole array.
        chunk_shape: The shape of a full chunk. Chunks at the end of an axis may be smaller.

    Raises:
        ShapeError: `max_chunk_size` is less than 1, or the shape is invalid.
    """

    shape: Shape
    chunk_shape: Shape

    def __init__(self, shape: Any, max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE) -> None:
        limit = check_max_chunk_size(max_chunk_size) or DEFAULT_MAX_CHUNK_SIZE
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "chunk_shape", chunk_shape_of(self.shape, limit))

    @property
    def chunk_grid(self) -> Shape:
        """The number of chunks along each axis."""
        return grid_of(self.shape, self.chunk_shape)

    @property
    def chunk_size(self) -> int:
        """The number of elements in a full chunk."""
        return prod(self.chunk_shape)

    @property
    def num_chunks(self) -> int:
        """The total number of chunks."""
        return prod(self.chunk_grid)

    def flat_index(self, *index: int) -> int:
        """Return an element's position in the whole array, counted in C order.

        Args:
            *index: The element's index, as one non-negative integer for each axis.

        Raises:
            IndexError: The index has the wrong length, or is outside the shape.
        """
        return flat_position(self._checked_index(index), self.shape)

    def flat_chunk_index(self, *index: int) -> int:
        """Return the position of the chunk that contains an element, counted in C order.

        Args:
            *index: The element's index, as one non-negative integer for each axis.

        Raises:
            IndexError: The index has the wrong length, or is outside the shape.
        """
        chunk_index = [
            i // size for i, size in zip(self._checked_index(index), self.chunk_shape, strict=True)
        ]
        return flat_position(chunk_index, self.chunk_grid)

    def regions(self) -> Iterator[Region]:
        """Return an iterator over the region of each chunk, as a tuple of slices, in C order."""
        return split_by_grid(full_region(self.shape), self.chunk_shape)

    def _checked_index(self, index: Sequence[int]) -> list[int]:
        if len(index) != len(self.shape):
            raise IndexError(
                f"Shape {self.shape} takes {len(self.shape)} indices, not {len(index)}."
            )
        if not all(0 <= i < size for i, size in zip(index, self.shape, strict=True)):
            raise IndexError(f"Index {tuple(index)} is outside shape {self.shape}.")
        return [operator.index(i) for i in index]


def check_max_chunk_size(max_chunk_size: int | None) -> int | None:
    """Return a user's `max_chunk_size` as an int or None. Raises ShapeError if it is below 1."""
    limit = None if max_chunk_size is None else operator.index(max_chunk_size)
    if limit is not None and limit < 1:
        raise ShapeError(f"max_chunk_size counts elements and is at least 1, not {limit}.")
    return limit
