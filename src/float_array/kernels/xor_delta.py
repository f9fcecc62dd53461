"""Which bits differ between two versions of a block, and the way from either to the other.

Only bits count, so it is lossless for every dtype, with NaN's payloads and the sign of zero.
"""

from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.copy import in_c_order
from float_array.kernels.native.loader import compiled, pointer

MOST_ELEMENTS = 1 << 32  # in a block, since a place is a uint32

_SIZES = (1, 2, 4, 8, 16)


class Changes(NamedTuple):
    """For each element that changed. The steps between places, and each column of flips, compress
    well when few values moved, and moved little."""

    places: NDArray  # uint32, rising: its index in C order
    flips: NDArray  # uint8, a row for each place: its old bytes XOR its new ones


def find_changes(old: NDArray, new: NDArray) -> Changes:
    """Between two blocks of one shape and dtype, with any strides.

    It works in memory for the worst case, so keep a block to some megabytes.
    """
    if (old.shape, old.dtype) != (new.shape, new.dtype) or old.size > MOST_ELEMENTS:
        raise ValueError(
            f"Changes are between blocks of one shape and dtype, and of at most {MOST_ELEMENTS:,} "
            f"elements. These are {old.dtype} {old.shape} and {new.dtype} {new.shape}."
        )
    old, new, size = in_c_order(old), in_c_order(new), old.itemsize
    if size in _SIZES and (library := compiled()):
        places, flips = np.empty(old.size, np.uint32), np.empty((old.size, size), np.uint8)
        blocks = pointer(old), pointer(new), old.size
        count = library.find_changes(size, *blocks, pointer(places), pointer(flips))
        return Changes(places[:count].copy(), flips[:count].copy())
    old, new = _words(old, size), _words(new, size)
    rows = np.flatnonzero((old != new).any(axis=1))
    return Changes(rows.astype(np.uint32), (old[rows] ^ new[rows]).view(np.uint8))


def apply_changes(values: NDArray, changes: Changes) -> None:
    """Turn the old block into the new, or the new into the old, in place. It lies in C order.

    Changes may come from a file: those that do not fit raise ValueError, and nothing is written.
    """
    places, flips, size = in_c_order(changes.places), in_c_order(changes.flips), values.itemsize
    if not (values.flags.c_contiguous and values.flags.writeable):
        raise ValueError("Changes are applied to a writable block in C order.")
    fits = places.ndim == 1 and flips.shape == (places.size, size)
    if not (fits and places.dtype == np.uint32 and flips.dtype == np.uint8):
        raise ValueError(f"Changes to {values.dtype} are a uint32 and {size} bytes for each place.")
    if places.size and not (int(places[-1]) < values.size and (places[:-1] < places[1:]).all()):
        raise ValueError(f"The places of the changes do not rise within {values.size:,} elements.")
    if size in _SIZES and (library := compiled()):
        addresses = pointer(values), pointer(places), pointer(flips)
        library.apply_changes(size, *addresses, places.size)
    else:
        _words(values, size)[places] ^= _words(flips, size)


def _words(values: NDArray, size: int) -> NDArray:
    """A view with a row of unsigned integers for each `size` bytes."""
    word = min(size & -size, 8)
    return values.reshape(-1).view(f"u{word}").reshape(-1, size // word)
