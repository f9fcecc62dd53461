"""Ndarrays on someone else's memory."""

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
from float_array.kernels.memory import Memory, copy_of, is_frozen, is_usable
from float_array.sources.base import InMemory, owned


def from_buffer(source: Any) -> InMemory:
    """An ndarray or a buffer, borrowed if it is aligned and native-endian, and else copied."""
    values, frozen = borrow(source, None, None)
    return from_memory(values, frozen=frozen)


def from_memory(values: NDArray, *, frozen: bool) -> InMemory:
    """The same, for an ndarray whose owner has said whether it can change."""
    return InMemory(values.view(), frozen) if is_usable(values) else owned(copy_of(values))


def refuse_mask(values: object) -> None:
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        raise DTypeError("A masked array has no faithful form here. Pass x.filled(value).")


def borrow(source: Any, shape: Any, dtype: DType | None) -> tuple[NDArray, bool]:
    """An ndarray on the memory of `source`, and whether that memory is immutable."""
    if isinstance(source, np.ndarray):
        refuse_mask(source)
        values, immutable, raw = source.view(np.ndarray), is_frozen(source), False
    elif (cffi := sys.modules.get("_cffi_backend")) and isinstance(source, cffi.FFI.CData):
        values, raw = _from_cffi(cffi.FFI(), source, shape, dtype)
        immutable = False
    elif isinstance(source, ctypes._Pointer | ctypes.c_void_p) and shape is not None:
        address, element = address_and_dtype(source)
        if not address:
            raise ShapeError("A ctypes pointer must not be NULL.")
        if dtype is not None and _ctypes_dtype(source) in (None, np.uint8):  # which points to bytes
            element = dtype
        values = Memory(address, source, False).array((prod(as_shape(shape)),), element)
        raw = immutable = False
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


def address_and_dtype(pointer: Any) -> tuple[int, DType]:
    """Of an integer, or a pointer or array of ctypes or cffi. With no known type, it is float32."""
    default = as_dtype("float32")
    if (cffi := sys.modules.get("_cffi_backend")) and isinstance(pointer, cffi.FFI.CData):
        ffi = cffi.FFI()
        address = int(ffi.cast(cffi.new_primitive_type("uintptr_t"), pointer))
        if not address or ffi.typeof(pointer).kind == "primitive":
            return address, default
        values, raw = _from_cffi(ffi, pointer, (1,), None)
        return address, default if raw else values.dtype
    ctypes_types = ctypes._Pointer | ctypes.Array | ctypes.c_void_p | ctypes.c_char_p
    if isinstance(pointer, ctypes_types) or type(pointer).__name__ == "CArgObject":  # from byref()
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0, _ctypes_dtype(pointer) or default
    return operator.index(pointer), default


def _ctypes_dtype(pointer: Any) -> DType | None:
    """None for `void *`, `char *` and structs."""
    kind = type(getattr(pointer, "_obj", pointer))
    while issubclass(kind, ctypes._Pointer | ctypes.Array):
        kind = kind._type_  # type: ignore[assignment]
    return np.dtype(kind) if getattr(kind, "_type_", "P") in "?bBhHiIlLqQfdg" else None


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
        raise DTypeError("A pointer has no length. Use ExternalFloatArray(pointer, shape=...).")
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
