"""What extension modules in C and C++ use: the headers, and the conversions that they call."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray, SourceArray, asarray, wrap, wrap_owned
from float_array.arrays.in_memory import FloatBuffer
from float_array.base.dtypes import NDArray, is_supported
from float_array.kernels.memory import copy_of, is_frozen
from float_array.kernels.native.bridge import set_objects
from float_array.kernels.native.build import INCLUDE_DIR
from float_array.sources.base import InMemory
from float_array.sources.foreign import native
from float_array.sources.foreign.protocol import is_array
from float_array.weights.weight_map import WeightMap

_new = object.__new__


def get_include() -> str:
    """Return the folder of the C and C++ headers, to add to a compiler's include path.

    Code that uses the headers links to nothing of this library. The call does not block.

    Returns:
        The path of the folder that contains `float_array/abi.h` and `float_array/array.hpp`.
    """
    return INCLUDE_DIR


def _c_api() -> Any:
    """Return a capsule with the `fa_python_api` table. Compiled modules call this by its name."""
    return _connected_bridge().bridge_api()


@cache
def _connected_bridge() -> Any:
    library = native.bridge()
    set_objects(library, array_type=SourceArray, hook_wrap=_wrap_result)
    set_objects(library, hook_export=_export, hook_import=_import)
    set_objects(library, hook_to_dict=_to_dict, hook_to_map=WeightMap)
    return library


def _export(x: Any) -> Any:
    """Return a capsule with a tensor for any array, or None if `x` is not an array."""
    if type(x) is np.ndarray and is_supported(x.dtype) and not is_frozen(x):
        return native.export(wrap_owned(copy_of(x)))  # several times faster than asarray()
    if not isinstance(x, BaseFloatArray) and hasattr(type(x), native.METHOD):
        native.check_capsule(capsule := x.__float_array__())
        return capsule
    return native.export(asarray(x)) if is_array(x) or native.is_capsule(x) else None


def _wrap_result(values: NDArray) -> BaseFloatArray:
    """Do what `wrap_owned` does in one call. Its three calls would add a sixth to a round trip."""
    array, source = _new(FloatBuffer), _new(InMemory)
    source.shape, source.dtype, source.form = values.shape, values.dtype, "owned"
    source.cached, array._fa_source = values, source
    return array


def _import(capsule: Any) -> BaseFloatArray:
    return wrap(native.import_capsule(capsule))


def _to_dict(weights: Any) -> dict[str, BaseFloatArray] | None:
    """Return frozen arrays by name, or None for another type. Tied weights are copied only once."""
    return dict(WeightMap(weights).snapshot().items()) if isinstance(weights, Mapping) else None
