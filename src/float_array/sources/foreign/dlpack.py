"""Importing and exporting arrays through DLPack, the standard for sharing tensors without a copy.

NumPy creates and consumes the capsules. It rejects bfloat16 and float8, so those pass through NumPy
as unsigned integers, and this module rewrites the type code in the capsule.
"""

import ctypes
from typing import Any

import numpy as np

from float_array.base.dtypes import DTYPES, NDArray, as_dtype, is_extended
from float_array.errors import DTypeError
from float_array.kernels.memory import copy_of
from float_array.sources.foreign.zero_copy import (
    is_dense,
    remap_copy_on_write,
    view_as_dtype,
    why_unsafe_to_share,
    without_write_protection,
)

CPU = (1, 0)

_NOT_GIVEN = object()
_MIN_MAPPED_BYTES = 256 << 10  # smaller arrays are faster to copy than to map
_UNSIGNED = 1
_IS_COPIED = 2
_CODES = {name: row.dlpack for name, row in DTYPES.items() if row.dlpack}
_NAMES = {code: name for name, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """The first fields of the C struct DLTensor, which an unversioned capsule begins with."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _Versioned(ctypes.Structure):
    """The first fields of the C struct DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Separate prototypes, because the functions on `ctypes.pythonapi` are shared with other libraries.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _versioned(capsule: Any) -> _Versioned:
    return _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))


def _tensor(capsule: Any) -> Any:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor"))
    if _is_named(capsule, b"dltensor_versioned") and _versioned(capsule).major == 1:
        return _versioned(capsule).tensor
    raise BufferError("it gave no unused capsule of DLPack 0 or 1")


def export(
    values: NDArray,
    *,
    stream: Any = _NOT_GIVEN,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
    consumer: str = "",
) -> Any:
    """Return a DLPack capsule of `values`, or of a copy if a consumer would crash or reject them.

    torch ignores DLPack's read-only flag, and an unversioned capsule has no such flag. So unless
    `copy` is False, a consumer that might write gets a copy or a copy-on-write mapping. `consumer`
    is the name of the calling library, if known. The other keywords are those of `__dlpack__`.

    Raises:
        BufferError: A copy is needed but `copy` is False, or DLPack does not have the dtype.
    """
    if stream not in (_NOT_GIVEN, None, -1) or (dl_device is not None and tuple(dl_device) != CPU):
        raise BufferError("The values are on the CPU. For a GPU, use to_torch(x, device=...).")
    numpy_dtype, code = values.dtype, None
    if is_extended(numpy_dtype):
        if numpy_dtype.name not in _CODES:
            raise BufferError(f"DLPack has no unpacked {numpy_dtype} type. Cast the array first.")
        numpy_dtype, code = np.dtype(f"u{numpy_dtype.itemsize}"), _CODES[numpy_dtype.name]
    versioned = max_version is not None and max_version[0] >= 1
    may_write = copy is None and (consumer == "torch" or not (versioned or consumer == "jax"))
    is_large, original = values.nbytes >= _MIN_MAPPED_BYTES, values
    if copy is False or (copy is None and is_large):
        values = without_write_protection(values)
    obstacle = why_unsafe_to_share(values) if values.size else None
    if obstacle and copy is False:
        raise BufferError(f"The array cannot be shared, since {obstacle}. Allow a copy.")
    # JAX rejects arrays with gaps. It can be recognized because it passes a stream even on the CPU.
    strict = stream is not _NOT_GIVEN or not versioned
    has_gaps = copy is None and strict and not is_dense(values)
    copied = bool(copy or obstacle or has_gaps)
    may_map = may_write and not copied and is_large
    if may_map and (mapped := remap_copy_on_write([values]) if values is original else {0: values}):
        values, copied = mapped[0], True
    elif (copied := copied or may_write) or not values.size:
        values = copy_of(values)
    # The unversioned capsule has no read-only flag, so NumPy makes it only of a writable array.
    exported = view_as_dtype(values, numpy_dtype, writable=copied or not versioned)
    capsule = exported.__dlpack__(max_version=max_version)
    if code is not None:
        _tensor(capsule).code = code
    if copied and versioned:
        _versioned(capsule).flags |= _IS_COPIED
    return capsule


class Capsule:
    """Wraps a bare DLPack capsule in the `__dlpack__` method that `np.from_dlpack` expects."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: Any) -> Any:
        return self._capsule


def import_array(producer: Any) -> NDArray:
    """Import an array in host memory through DLPack, as a zero-copy ndarray that keeps it alive.

    Raises DTypeError if the producer cannot export it.
    """
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:  # the producer is older than the max_version keyword
            capsule = producer.__dlpack__()
        tensor = _tensor(capsule)
        name = _NAMES.get(tensor.code)
        if name is not None:
            tensor.code = _UNSIGNED
        values: NDArray = np.from_dlpack(Capsule(capsule))
    except (BufferError, RuntimeError) as error:
        raise DTypeError(
            f"{type(producer).__name__} cannot be taken through DLPack ({error}). "
            "Convert it to an ndarray first."
        ) from None
    return values if name is None else values.view(as_dtype(name))
