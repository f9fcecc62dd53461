"""Arrays that borrow someone else's memory."""

import array
import operator
import sys
import weakref
from collections.abc import Callable
from math import prod
from typing import Any, Self

import numpy as np

from float_array.arrays.resident import ArrayView
from float_array.arrays.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import DType, NDArray, as_dtype
from float_array.kernels.memory import Memory, is_frozen, seal


class ExternalFloatArray(ArrayView):
    """Borrows an ndarray or any buffer, and keeps it alive. Never copies.

    `dtype` says how to read raw bytes (float32 if not given), and converts nothing. `frozen`
    is the owner's promise not to change the memory. Raises DTypeError for memory that is
    misaligned or byte-swapped, and ShapeError for a `shape` that does not fit.
    """

    def __init__(
        self, source: Any, *, shape: Any = None, dtype: Any = None, frozen: bool = False
    ) -> None:
        values, immutable = borrow(source, shape, None if dtype is None else as_dtype(dtype))
        require_usable(values)
        self._frozen = bool(frozen) or immutable
        self._raw = self._sealed = seal(reshaped(values, shape), self._frozen)

    @classmethod
    def from_address(
        cls,
        address: int,
        shape: Any,
        dtype: Any = "float32",
        *,
        strides: Any = None,
        owner: object = None,
        release: Callable[[], object] | None = None,
        frozen: bool = False,
    ) -> Self:
        """Borrow the memory at `address`, with `strides` in bytes.

        `owner` is kept, and `release()` put off, until the last view or export is gone; then it
        runs once. If this call raises, `release` does not run: the memory is still the caller's.
        """
        address, shape, dtype = operator.index(address), as_shape(shape), as_dtype(dtype)
        if address < 0 or (address == 0 and prod(shape)):
            raise ShapeError(f"Address {address} cannot hold an array of shape {shape}.")
        if strides is not None:
            strides = tuple(map(operator.index, strides))
            if len(strides) != len(shape):
                raise ShapeError(f"Strides {strides} do not match shape {shape}: give one an axis.")
        if release is not None and not callable(release):
            raise DTypeError(f"release must be a function of no arguments, not {release!r}.")
        # NumPy would take a null address as a request for memory, and drop our base.
        memory = Memory(address or 64, owner, bool(frozen))
        wrapped = cls(memory.array(shape, dtype, strides), frozen=frozen)
        if release is not None:
            # Not at exit, when other threads and exit hooks may still read the memory.
            weakref.finalize(memory, _release, release, owner).atexit = False
        return wrapped


def _release(release: Callable[[], object], owner: object) -> None:
    """Takes `owner` only to keep it alive during the call."""
    release()


def borrow(source: Any, shape: Any, dtype: DType | None) -> tuple[NDArray, bool]:
    """An ndarray on the memory of `source`, and whether that memory is immutable."""
    if isinstance(source, np.ndarray):
        if hasattr(source, "mask"):
            raise DTypeError("A masked array has no faithful form here. Pass x.filled(value).")
        values, immutable, raw = source.view(np.ndarray), is_frozen(source), False
    elif (cffi := sys.modules.get("_cffi_backend")) and isinstance(source, cffi.FFI.CData):
        values, raw = _from_cffi(cffi.FFI(), source, shape, dtype)
        immutable = False
    elif (arrow := sys.modules.get("pyarrow")) and isinstance(source, arrow.Buffer):
        # Arrow labels its raw bytes int8.
        values, immutable, raw = np.frombuffer(source, np.uint8), not source.is_mutable, True
    else:
        values, raw = _from_buffer(source)
        immutable = type(getattr(source, "obj", source)) is bytes
    if raw and dtype is None:
        dtype = as_dtype("float32")
    if dtype is not None and dtype != values.dtype.newbyteorder("="):
        values = _interpret(values, dtype)
    as_dtype(values.dtype)
    return values, immutable


def _from_buffer(source: Any) -> tuple[NDArray, bool]:
    """The buffer as an ndarray, which pins it, and whether it is bytes of no stated type."""
    try:
        view = memoryview(source)
    except TypeError:
        raise DTypeError(
            f"{type(source).__name__} has no memory to borrow. "
            "Use asarray() for a tensor, or FloatBuffer() to copy values."
        ) from None
    if "&" in view.format or view.format.endswith(("P", "z", "Z")):
        raise DTypeError("A pointer has no length. Use ExternalFloatArray.from_address().")
    if view.format.endswith("c"):
        return np.asarray(view).view(np.uint8), True
    typed = isinstance(view.obj, array.array | np.ndarray) and view.itemsize == view.obj.itemsize
    return np.asarray(view), view.format == "B" and not typed


def _from_cffi(ffi: Any, source: Any, shape: Any, dtype: DType | None) -> tuple[NDArray, bool]:
    ctype = item = ffi.typeof(source)
    sizes = []
    while item.kind in ("array", "pointer") and (item is ctype or item.kind == "array"):
        sizes.append(item.length if item is not ctype else -1)
        item = item.item
    raw = item.cname in ("char", "void")
    if not sizes or (item.kind != "primitive" and not raw):
        raise DTypeError(f"A cffi {ctype.cname} is not an array of numbers.")
    names = {"float": "f", "double": "d", "long double": "g", "_Bool": "?"}
    if raw or item.cname in names:
        element = np.dtype(names.get(item.cname, "B"))
    elif "omplex" in item.cname:
        element = np.dtype(f"c{ffi.sizeof(item)}")
    else:
        element = np.dtype(f"{'i' if int(ffi.cast(item, -1)) < 0 else 'u'}{ffi.sizeof(item)}")
    if ctype.kind == "array":
        return np.frombuffer(ffi.buffer(source), element).reshape(sizes), raw
    if shape is None or source == ffi.NULL:
        raise ShapeError("A cffi pointer must not be NULL, and needs shape= to give it a length.")
    size = (dtype or as_dtype("float32") if raw else dtype or element).itemsize
    return np.frombuffer(ffi.buffer(source, prod(as_shape(shape)) * size), element), raw


def _interpret(values: NDArray, dtype: DType) -> NDArray:
    if values.dtype != np.uint8:
        raise DTypeError(
            f"The source holds {values.dtype}, and reading it as {dtype} would need a copy. "
            "FloatBuffer(source, dtype=...) converts; memoryview(source).cast('B') gives raw bytes."
        )
    if not values.flags.c_contiguous:
        raise ShapeError(f"Bytes with gaps between them cannot be read as {dtype}.")
    if values.size % dtype.itemsize:
        raise ShapeError(
            f"{values.size} bytes are not a whole number of {dtype} values. "
            "Give the right dtype=, or slice a memoryview of the source."
        )
    return values.reshape(-1).view(dtype)


def require_usable(values: NDArray) -> None:
    """Refuse memory that only a copy could make into what `data()` promises."""
    dtype = as_dtype(values.dtype)
    if not values.dtype.isnative:
        raise DTypeError(f"The memory is byte-swapped {dtype}. asarray() makes a native copy.")
    if not values.flags.aligned:
        raise DTypeError(f"The memory is misaligned for {dtype}. asarray() makes an aligned copy.")


def reshaped(values: NDArray, shape: Any) -> NDArray:
    """A view in `shape`, if one is given."""
    if shape is None:
        return values
    try:
        return values.reshape(shape, copy=False)
    except ValueError:
        raise ShapeError(
            f"{values.size} {values.dtype} values in shape {values.shape}, with strides "
            f"{values.strides}, cannot be viewed in shape {shape}."
        ) from None
