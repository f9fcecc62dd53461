"""The dtypes that an array can have: NumPy's numbers and booleans, and those of ml_dtypes."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from float_array.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]


class DTypeInfo(NamedTuple):
    """A dtype's width, and its names in other libraries. None means that a library lacks it."""

    bits: int
    safetensors: str | None
    torch: str | None  # the names of its storage classes, if any, the usual one first
    dlpack: int | None = None  # the DLPack type code, given only if NumPy does not know it


# The keys are NumPy's names, which torch also uses.
DTYPES = {
    "bool": DTypeInfo(8, "BOOL", "Bool"),
    "uint8": DTypeInfo(8, "U8", "Byte Untyped _Untyped QUInt8 QUInt4x2 QUInt2x4"),
    "int8": DTypeInfo(8, "I8", "Char QInt8"),
    "uint16": DTypeInfo(16, "U16", ""),
    "int16": DTypeInfo(16, "I16", "Short"),
    "uint32": DTypeInfo(32, "U32", ""),
    "int32": DTypeInfo(32, "I32", "Int QInt32"),
    "uint64": DTypeInfo(64, "U64", ""),
    "int64": DTypeInfo(64, "I64", "Long"),
    "float16": DTypeInfo(16, "F16", "Half"),
    "bfloat16": DTypeInfo(16, "BF16", "BFloat16", 4),
    "float32": DTypeInfo(32, "F32", "Float"),
    "float64": DTypeInfo(64, "F64", "Double"),
    "complex64": DTypeInfo(64, "C64", "ComplexFloat"),
    "complex128": DTypeInfo(128, None, "ComplexDouble"),
    "float8_e3m4": DTypeInfo(8, None, None, 7),
    "float8_e4m3": DTypeInfo(8, None, None, 8),
    "float8_e4m3b11fnuz": DTypeInfo(8, None, None, 9),
    "float8_e4m3fn": DTypeInfo(8, "F8_E4M3", "", 10),
    "float8_e4m3fnuz": DTypeInfo(8, "F8_E4M3FNUZ", "", 11),
    "float8_e5m2": DTypeInfo(8, "F8_E5M2", "", 12),
    "float8_e5m2fnuz": DTypeInfo(8, "F8_E5M2FNUZ", "", 13),
    "float8_e8m0fnu": DTypeInfo(8, "F8_E8M0", "", 14),
    "float4_e2m1fn": DTypeInfo(4, "F4", None),
    "float6_e2m3fn": DTypeInfo(6, "F6_E2M3", None),
    "float6_e3m2fn": DTypeInfo(6, "F6_E3M2", None),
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
_dtypes_by_name: dict[str, DType] = {}


def is_extended(dtype: DType) -> bool:
    """Return whether the dtype comes from the ml_dtypes package, as bfloat16 and float8 do."""
    return dtype.isbuiltin == 2 and dtype.type.__module__ == "ml_dtypes"


def is_supported(dtype: DType) -> bool:
    return dtype.kind in "fiubc" or is_extended(dtype)


def is_floating(dtype: DType) -> bool:
    """Return whether the dtype is a real floating-point type, including bfloat16 and float8."""
    return dtype.kind == "f" or (is_extended(dtype) and "float" in dtype.name)


def float_info(dtype: DType) -> Any:
    """Return the `finfo` of a floating-point dtype, including the dtypes of ml_dtypes."""
    if not is_extended(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def as_dtype(dtype: Any) -> DType:
    """Return the native-endian NumPy dtype for a dtype or a dtype name.

    It accepts NumPy, torch and JAX dtypes, and short names such as "bf16". Raises DTypeError if the
    name is unknown, or if the dtype is neither numeric nor boolean.
    """
    if type(dtype).__module__ == "torch":
        dtype = str(dtype)
    if type(dtype) is not str:
        return _checked(dtype)
    if dtype not in _dtypes_by_name:
        name = _SPELLINGS.get(dtype.lower(), dtype.removeprefix("torch."))
        if name.lower() in ("fp8", "float8"):
            raise DTypeError(f'{dtype!r} is several dtypes. Name "float8_e4m3fn" or "float8_e5m2".')
        if name.startswith(_EXTENDED):
            import ml_dtypes  # noqa: F401  # registers the names; imported late as it is slow
        _dtypes_by_name[dtype] = _checked(name)
    return _dtypes_by_name[dtype]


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
