"""Sources that borrow Arrow's memory. Nothing here runs unless pyarrow has been imported."""

import sys
from typing import Any

import numpy as np

from float_array._runtime.messages import printable
from float_array.base.dtypes import as_dtype
from float_array.errors import DTypeError
from float_array.sources.base import Source, owned
from float_array.sources.concat import Concatenated
from float_array.sources.foreign.buffers import borrow, from_memory
from float_array.sources.materialize import snapshot
from float_array.sources.view_ops import RESHAPE, TRANSPOSE
from float_array.sources.views import apply_view


def from_arrow(x: Any) -> Source:
    """Borrows a buffer, a tensor or an array. It is frozen only if Arrow calls it immutable."""
    pa = sys.modules["pyarrow"]
    if not getattr(x, "is_cpu", True):
        raise DTypeError("The Arrow data is on a device. Copy it to the CPU first.")
    if isinstance(x, pa.Buffer):  # bytes of no stated type, read as any others are
        values, _ = borrow(memoryview(x).cast("B") if x.size else b"", None, None)
        return from_memory(values, frozen=not x.is_mutable)
    if isinstance(x, pa.Tensor):
        return from_memory(x.to_numpy(), frozen=not x.is_mutable)
    if isinstance(x, pa.Array):
        return _from_array(pa, x)
    if isinstance(x, pa.ChunkedArray):
        parts = [_from_array(pa, part) for part in x.chunks or [x.combine_chunks()]]
        return parts[0] if len(parts) == 1 else Concatenated(list(map(snapshot, parts)), 0)
    raise DTypeError(
        f"An Arrow {type(x).__name__} has no faithful form here. "
        "Pass a column, an array, a dense tensor or a buffer."
    )


def _from_array(pa: Any, x: Any) -> Source:
    if x.null_count:
        raise DTypeError(
            f"The Arrow array has nulls ({x.null_count:,}), which have no faithful form here. "
            "Pass x.fill_null(value) or x.drop_null()."
        )
    kind = x.type
    if isinstance(kind, pa.FixedShapeTensorType):
        stored = apply_view(_from_array(pa, x.storage), RESHAPE, (len(x), *kind.shape))
        order = kind.permutation or range(len(kind.shape))
        return apply_view(stored, TRANSPOSE, (0, *(axis + 1 for axis in order)))
    if pa.types.is_fixed_size_list(kind):
        # `values` is all of the child array, whatever slice of the lists this is.
        size = kind.list_size
        items = _from_array(pa, x.values.slice(x.offset * size, len(x) * size))
        return apply_view(items, RESHAPE, (len(x), size, *items.shape[1:]))
    if pa.types.is_boolean(kind):  # packed eight to a byte, so this copies
        return owned(x.to_numpy(zero_copy_only=False))
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise DTypeError(
            f"An Arrow array of {printable(str(kind))} has no faithful form here. "
            "Cast it to numbers, or to lists of a fixed size."
        )
    letter = "f" if pa.types.is_floating(kind) else "iu"[pa.types.is_unsigned_integer(kind)]
    dtype, buffer = as_dtype(f"{letter}{kind.bit_width // 8}"), x.buffers()[1]
    if not len(x):
        return owned(np.empty(0, dtype))
    values = np.frombuffer(buffer, dtype, len(x), x.offset * dtype.itemsize)
    return from_memory(values, frozen=not buffer.is_mutable)
