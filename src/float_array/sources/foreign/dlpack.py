"""DLPack, in both directions.

NumPy makes and takes the capsules. It refuses bfloat16 and float8, so those pass through it as
unsigned integers, and the type code in the capsule is changed on the way.
"""

import ctypes
from typing import Any

import numpy as np

from float_array.base.dtypes import DTYPES, NDArray, as_dtype, is_extended
from float_array.errors import DTypeError
from float_array.kernels.memory import copy_of
from float_array.sources.foreign.zero_copy import remap
from float_array.sources.foreign.zero_copy import is_dense, obstacle_to_sharing, relabelled

CPU = (1, 0)

_NOT_GIVEN = object()
_LEAST_MAPPED_BYTES = 256 << 10  # fewer are copied faster
_UNSIGNED = 1
_IS_COPIED = 2
_CODES = {name: row.dlpack for name, row in DTYPES.items() if row.dlpack}
_NAMES = {code: name for name, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, with which the unversioned capsule begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the functions on `ctypes.pythonapi` are shared with everyone.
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
    """A capsule of `values`, or of a copy where they would crash or be refused by a consumer.

    torch ignores the read-only flag, and an unversioned capsule has none. So such a `consumer`
    gets a copy, or a copy-on-write mapping, unless `copy` is False.

    Raises BufferError for such values if `copy` is False, and for a dtype that DLPack lacks.
    """
    if stream not in (_NOT_GIVEN, None, -1) or (dl_device is not None and tuple(dl_device) != CPU):
        raise BufferError("The values are on the CPU. For a GPU, use to_torch(x, device=...).")
    carrier, code = values.dtype, None
    if is_extended(carrier):
        if carrier.name not in _CODES:
            raise BufferError(f"DLPack cannot carry {carrier} one to a byte. Convert it first.")
        carrier, code = np.dtype(f"u{carrier.itemsize}"), _CODES[carrier.name]
    versioned = max_version is not None and max_version[0] >= 1
    obstacle = obstacle_to_sharing(values) if values.size else None
    if obstacle and copy is False:
        raise BufferError(f"The array cannot be shared, since {obstacle}. Allow a copy.")
    # JAX takes nothing with gaps. Unlike NumPy and torch, it names a stream even on the CPU.
    strict = stream is not _NOT_GIVEN or not versioned
    gaps = copy is None and strict and not is_dense(values)
    copied = bool(copy or obstacle or gaps)
    may_write = copy is None and (consumer == "torch" or not (versioned or consumer == "jax"))
    may_map = may_write and not copied and values.nbytes >= _LEAST_MAPPED_BYTES
    if may_map and (mapped := remap([values])):
        values, copied = mapped[0], True
    elif (copied := copied or may_write) or not values.size:
        values = copy_of(values)
    # The unversioned capsule has no read-only flag, so NumPy makes it only of a writable array.
    shown = relabelled(values, carrier, writable=copied or not versioned)
    capsule = shown.__dlpack__(max_version=max_version)
    if code is not None:
        _tensor(capsule).code = code
    if copied and versioned:
        _versioned(capsule).flags |= _IS_COPIED
    return capsule


class Capsule:
    """A capsule in the form that `np.from_dlpack` takes."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: Any) -> Any:
        return self._capsule


def take(producer: Any) -> NDArray:
    """An ndarray on the host memory of `producer`, which it keeps alive. Raises DTypeError."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0))
        except TypeError:  # it is older than the keyword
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
