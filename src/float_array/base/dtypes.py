"""The dtypes that an array can have: NumPy's numbers and booleans, and those of ml_dtypes."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from float_array.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]


class Known(NamedTuple):
    """What others call a dtype. None where they lack it."""

    bits: int
    safetensors: str | None
    torch: str | None  # its classes of storage, if any, with the usual one first
    dlpack: int | None = None  # only where NumPy does not know the code


# By NumPy's name, which is torch's too.
DTYPES = {
    "bool": Known(8, "BOOL", "Bool"),
    "uint8": Known(8, "U8", "Byte Untyped _Untyped QUInt8 QUInt4x2 QUInt2x4"),
    "int8": Known(8, "I8", "Char QInt8"),
    "uint16": Known(16, "U16", ""),
    "int16": Known(16, "I16", "Short"),
    "uint32": Known(32, "U32", ""),
    "int32": Known(32, "I32", "Int QInt32"),
    "uint64": Known(64, "U64", ""),
    "int64": Known(64, "I64", "Long"),
    "float16": Known(16, "F16", "Half"),
    "bfloat16": Known(16, "BF16", "BFloat16", 4),
    "float32": Known(32, "F32", "Float"),
    "float64": Known(64, "F64", "Double"),
    "complex64": Known(64, "C64", "ComplexFloat"),
    "complex128": Known(128, None, "ComplexDouble"),
    "float8_e3m4": Known(8, None, None, 7),
    "float8_e4m3": Known(8, None, None, 8),
    "float8_e4m3b11fnuz": Known(8, None, None, 9),
    "float8_e4m3fn": Known(8, "F8_E4M3", "", 10),
    "float8_e4m3fnuz": Known(8, "F8_E4M3FNUZ", "", 11),
    "float8_e5m2": Known(8, "F8_E5M2", "", 12),
    "float8_e5m2fnuz": Known(8, "F8_E5M2FNUZ", "", 13),
    "float8_e8m0fnu": Known(8, "F8_E8M0", "", 14),
    "float4_e2m1fn": Known(4, "F4", None),
    "float6_e2m3fn": Known(6, "F6_E2M3", None),
    "float6_e3m2fn": Known(6, "F6_E3M2", None),
}

_EXTENDED = ("bfloat", "float4_", "float6_", "float8_", "int2", "int4", "uint2", "uint4")
_SPELLINGS = {
    "bf16": "bfloat16",
    **{f"{start}{bits}": f"float{bits}" for start in ("f", "fp") for bits in (16, 32, 64)},
    **{f"{start}e4m3": "float8_e4m3fn" for start in ("", "f8_", "fp8_")},
    **{f"{start}e4m3fn": "float8_e4m3fn" for start in ("", "fp8_")},
    **{f"{start}e5m2": "float8_e5m2" for start in ("", "f8_", "fp8_")},
    "torch.float": "float32",
    "torch.int": "int32",
}
_known: dict[str, DType] = {}


def is_extended(dtype: DType) -> bool:
    """Whether the dtype comes from ml_dtypes."""
    return dtype.isbuiltin == 2 and dtype.type.__module__ == "ml_dtypes"


def is_supported(dtype: DType) -> bool:
    return dtype.kind in "fiubc" or is_extended(dtype)


def is_floating(dtype: DType) -> bool:
    """Whether the dtype holds real floating-point numbers, bfloat16 and float8 included."""
    return dtype.kind == "f" or (is_extended(dtype) and "float" in dtype.name)


def as_dtype(dtype: Any) -> DType:
    """The native-endian dtype that `dtype` names, in anybody's spelling. Raises DTypeError."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype)
    if type(dtype) is not str:
        return _checked(dtype)
    if dtype not in _known:
        name = _SPELLINGS.get(dtype.lower(), dtype.removeprefix("torch."))
        if name.lower() in ("fp8", "float8"):
            raise DTypeError(f'{dtype!r} is several dtypes. Name "float8_e4m3fn" or "float8_e5m2".')
        if name.startswith(_EXTENDED):
            import ml_dtypes  # noqa: F401  # teaches NumPy the names; slow, hence so late
        _known[dtype] = _checked(name)
    return _known[dtype]


def _checked(name: Any) -> DType:
    try:
        dtype: DType | None = None if name is None else np.dtype(name)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise DTypeError(f'{name!r} is not a dtype. Name one such as "float32" or "bfloat16".')
    if not is_supported(dtype):
        raise DTypeError(
            f"An array holds numbers or booleans, and dtype {dtype} is neither. "
            "Convert the values first, or keep them outside the array."
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")
