"""The dtypes that an array can have: NumPy's numbers and booleans, and those of ml_dtypes."""

from typing import Any, TypeAlias

import numpy as np

from float_array.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]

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
