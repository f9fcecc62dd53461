"""Lossless deltas between two versions of a block, stored as the XOR of the changed elements.

Elements are compared by their bits, so a delta is exact for every dtype. It preserves NaN payloads
and the sign of zero.
"""

from typing import NamedTuple

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.copy import in_c_order
from float_array.kernels.memory import address_of
from float_array.kernels.native.loader import compiled

_MAX_ELEMENTS = 1 << 32  # in one block, because an index is a uint32

_ITEM_SIZES = (1, 2, 4, 8, 16)


class Changes(NamedTuple):
    """The indices of the elements that differ between two blocks, and the bits that differ.

    If few values changed, and only slightly, the gaps between the indices and each byte column of
    the XORs compress well.
    """

    indices: NDArray  # uint32, increasing: each changed element's index in C order
    flips: NDArray  # uint8, one row per changed element: its old bytes XOR its new bytes


def find_changes(old: NDArray, new: NDArray) -> Changes:
    """Return the changes between two blocks that have the same shape and dtype, and any strides.

    It allocates enough memory for every element to have changed, so keep blocks to a few megabytes.
    """
    if (old.shape, old.dtype) != (new.shape, new.dtype) or old.size > _MAX_ELEMENTS:
        raise ValueError(
            f"A delta needs two blocks of one shape and dtype, with at most {_MAX_ELEMENTS:,} "
            f"elements, but got {old.dtype} {old.shape} and {new.dtype} {new.shape}."
        )
    old, new, size = in_c_order(old), in_c_order(new), old.itemsize
    if size in _ITEM_SIZES and (library := compiled()):
        indices, flips = np.empty(old.size, np.uint32), np.empty((old.size, size), np.uint8)
        blocks = address_of(old), address_of(new), old.size
        count = library.find_changes(size, *blocks, address_of(indices), address_of(flips))
        return Changes(indices[:count].copy(), flips[:count].copy())
    old, new = _words(old, size), _words(new, size)
    rows = np.flatnonzero((old != new).any(axis=1))
    return Changes(rows.astype(np.uint32), (old[rows] ^ new[rows]).view(np.uint8))


def apply_changes(values: NDArray, changes: Changes) -> None:
    """XOR `changes` from `find_changes(old, new)` into `values`, which turns `old` into `new`.

    Applying them to `new` gives `old`. `values` must be writable and C-contiguous. The changes may
    come from an untrusted file. If they do not fit `values`, ValueError is raised and nothing is
    written.
    """
    indices, flips, size = in_c_order(changes.indices), in_c_order(changes.flips), values.itemsize
    if not (values.flags.c_contiguous and values.flags.writeable):
        raise ValueError("Changes can be applied only to a writable, C-contiguous block.")
    fits = indices.ndim == 1 and flips.shape == (indices.size, size)
    if not (fits and indices.dtype == np.uint32 and flips.dtype == np.uint8):
        raise ValueError(f"Changes to {values.dtype} each need a uint32 index and {size} bytes.")
    if indices.size and not (int(indices[-1]) < values.size and (indices[:-1] < indices[1:]).all()):
        raise ValueError(f"The indices of the changes must increase and be below {values.size:,}.")
    if size in _ITEM_SIZES and (library := compiled()):
        addresses = address_of(values), address_of(indices), address_of(flips)
        library.apply_changes(size, *addresses, indices.size)
    else:
        _words(values, size)[indices] ^= _words(flips, size)


def _words(values: NDArray, size: int) -> NDArray:
    """Return a 2-d view of `values` that has one row of unsigned integers per `size` bytes."""
    word = min(size & -size, 8)
    return values.reshape(-1).view(f"u{word}").reshape(-1, size // word)
