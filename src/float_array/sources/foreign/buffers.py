"""Zero-copy ndarrays on memory that other code owns: buffers, and ctypes and cffi pointers."""

import array
import ctypes
import operator
import sys
from math import prod
from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, as_dtype
from float_array.base.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import Memory, copy_of, is_aligned_native, is_frozen
from float_array.sources.base import InMemory, owned

_CTYPES_POINTERS = (ctypes._Pointer, ctypes.Array, ctypes.c_void_p, ctypes.c_char_p)


def from_buffer(source: Any) -> InMemory:
    """Wrap an ndarray or a buffer as a source, copying it only if misaligned or byte-swapped."""
    values, frozen = borrow(source, None, None)
    return from_memory(values, frozen=frozen)


def from_memory(values: NDArray, *, frozen: bool) -> InMemory:
    """Wrap an ndarray as a source, trusting the caller about whether its memory is `frozen`.

    The ndarray is copied only if it is misaligned or byte-swapped.
    """
    return InMemory(values.view(), frozen) if is_aligned_native(values) else owned(copy_of(values))


def check_not_masked(values: object) -> None:
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        raise DTypeError("A masked array is not supported. Pass x.filled(value).")


def borrow(source: Any, shape: Any, dtype: DType | None) -> tuple[NDArray, bool]:
    """Return a zero-copy ndarray on the memory of `source`, and whether that memory is immutable.

    A pointer needs `shape` to give it a length. Untyped bytes are read as `dtype`, or as float32.
    """
    if isinstance(source, np.ndarray):
        check_not_masked(source)
        values, immutable, is_raw = source.view(np.ndarray), is_frozen(source), False
    elif (cffi := sys.modules.get("_cffi_backend")) and isinstance(source, cffi.FFI.CData):
        values, is_raw = _from_cffi(cffi.FFI(), source, shape, dtype)
        immutable = False
    elif isinstance(source, ctypes._Pointer | ctypes.c_void_p) and shape is not None:
        address, element = address_and_dtype(source)
        if not address:
            raise ShapeError("A ctypes pointer must not be NULL.")
        if dtype is not None and _ctypes_dtype(source) in (None, np.uint8):  # a pointer to bytes
            element = dtype
        values = Memory(address, source, False).array((prod(as_shape(shape)),), element)
        is_raw = immutable = False
    elif (arrow := sys.modules.get("pyarrow")) and isinstance(source, arrow.Buffer):
        # Arrow labels its raw bytes int8.
        values, immutable, is_raw = np.frombuffer(source, np.uint8), not source.is_mutable, True
    else:
        values, is_raw = _from_buffer_protocol(source)
        immutable = type(getattr(source, "obj", source)) is bytes
    if is_raw and dtype is None:
        dtype = as_dtype("float32")
    if dtype is not None and dtype != values.dtype.newbyteorder("="):
        values = _view_bytes_as(values, dtype)
    as_dtype(values.dtype)
    return values, immutable


def address_and_dtype(pointer: Any) -> tuple[int, DType]:
    """Return the address and element type of an integer, or a ctypes or cffi pointer or array.

    The element type is float32 if the pointer does not specify one.
    """
    default = as_dtype("float32")
    if (cffi := sys.modules.get("_cffi_backend")) and isinstance(pointer, cffi.FFI.CData):
        ffi = cffi.FFI()
        address = int(ffi.cast(cffi.new_primitive_type("uintptr_t"), pointer))
        if not address or ffi.typeof(pointer).kind == "primitive":
            return address, default
        values, is_raw = _from_cffi(ffi, pointer, (1,), None)
        return address, default if is_raw else values.dtype
    if isinstance(pointer, _CTYPES_POINTERS) or type(pointer).__name__ == "CArgObject":  # byref()
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0, _ctypes_dtype(pointer) or default
    return operator.index(pointer), default


def _ctypes_dtype(pointer: Any) -> DType | None:
    """Return the dtype that a ctypes pointer points to, or None for void, char and structs."""
    kind = type(getattr(pointer, "_obj", pointer))
    while issubclass(kind, ctypes._Pointer | ctypes.Array):
        kind = kind._type_  # type: ignore[assignment]
    return np.dtype(kind) if getattr(kind, "_type_", "P") in "?bBhHiIlLqQfdg" else None


def _from_buffer_protocol(source: Any) -> tuple[NDArray, bool]:
    """Return an ndarray that keeps a buffer alive, and whether the buffer is untyped bytes."""
    try:
        view = memoryview(source)
    except TypeError:
        raise DTypeError(
            f"{type(source).__name__} has no memory to borrow. "
            "Use asarray() for a tensor, or FloatBuffer() to copy values."
        ) from None
    if "&" in view.format or view.format.endswith(("P", "z", "Z")):
        raise DTypeError("A pointer has no length. Use ExternalFloatArray(pointer, shape=...).")
    if view.format.endswith("c"):
        return np.asarray(view).view(np.uint8), True
    typed = isinstance(view.obj, array.array | np.ndarray) and view.itemsize == view.obj.itemsize
    return np.asarray(view), view.format == "B" and not typed


def _from_cffi(ffi: Any, source: Any, shape: Any, dtype: DType | None) -> tuple[NDArray, bool]:
    """Return an ndarray on a cffi array or pointer, and whether it is untyped bytes."""
    ctype = item = ffi.typeof(source)
    sizes = []
    while item.kind in ("array", "pointer") and (item is ctype or item.kind == "array"):
        sizes.append(item.length if item is not ctype else -1)
        item = item.item
    is_raw = item.cname in ("char", "void")
    if not sizes or (item.kind != "primitive" and not is_raw):
        raise DTypeError(f"A cffi {ctype.cname} is not an array of numbers.")
    names = {"float": "f", "double": "d", "long double": "g", "_Bool": "?"}
    if is_raw or item.cname in names:
        element = np.dtype(names.get(item.cname, "B"))
    elif "omplex" in item.cname:
        element = np.dtype(f"c{ffi.sizeof(item)}")
    else:
        element = np.dtype(f"{'i' if int(ffi.cast(item, -1)) < 0 else 'u'}{ffi.sizeof(item)}")
    if ctype.kind == "array":
        return np.frombuffer(ffi.buffer(source), element).reshape(sizes), is_raw
    if shape is None or source == ffi.NULL:
        raise ShapeError("A cffi pointer must not be NULL, and needs shape= to give it a length.")
    size = (dtype or as_dtype("float32") if is_raw else dtype or element).itemsize
    return np.frombuffer(ffi.buffer(source, prod(as_shape(shape)) * size), element), is_raw


def _view_bytes_as(values: NDArray, dtype: DType) -> NDArray:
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


def require_aligned_native(values: NDArray) -> None:
    """Raise DTypeError if an ndarray is byte-swapped or misaligned, so that it needs a copy."""
    dtype = as_dtype(values.dtype)
    if not values.dtype.isnative:
        raise DTypeError(f"The memory is byte-swapped {dtype}. asarray() makes a native copy.")
    if not values.flags.aligned:
        raise DTypeError(f"The memory is misaligned for {dtype}. asarray() makes an aligned copy.")


def reshaped(values: NDArray, shape: Any) -> NDArray:
    """Return a view of `values` in `shape`, if given. Raise ShapeError if that needs a copy."""
    if shape is None:
        return values
    try:
        return values.reshape(shape, copy=False)
    except ValueError:
        raise ShapeError(
            f"{values.size} {values.dtype} values in shape {values.shape}, with strides "
            f"{values.strides}, cannot be viewed in shape {shape}."
        ) from None
