"""What arrays call for their operators, their methods and the gradients of their views."""

from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.operators import operations
from float_array.ops.elementwise import mod, op_for
from float_array.ops.matmul import matmul
from float_array.ops.methods import METHODS
from float_array.ops.op import run
from float_array.ops.view_vjps import track_view
from float_array.sources.foreign.protocol import is_array
from float_array.sources.foreign.python_values import is_python_value

_SPECIAL: dict[np.ufunc, Any] = {
    np.matmul: (matmul, {}),
    np.mod: (mod, {"fmod": False}),
    np.fmod: (mod, {"fmod": True}),
}


def _apply_ufunc(ufunc: np.ufunc, *inputs: Any) -> Any:
    """The op of `ufunc`, or NotImplemented if an input is no array or would rather do it itself."""
    for x in inputs:
        if not isinstance(x, BaseFloatArray) and not _is_operand(x):
            return NotImplemented
    if type(ufunc) is not np.ufunc:  # Numba's may compile a loop for these dtypes when it is called
        return ufunc(*[np.asarray(x) if isinstance(x, BaseFloatArray) else x for x in inputs])
    op, attributes = _SPECIAL.get(ufunc) or (op_for(ufunc), {})
    return run(op, inputs, attributes)


def _is_operand(x: Any) -> bool:
    return is_python_value(x) or (getattr(x, "__array_ufunc__", True) is not None and is_array(x))


operations.apply_ufunc = _apply_ufunc
operations.methods = METHODS
operations.track_view = track_view
