"""Asynchronous operations (ops) on arrays, and their gradients.

An op returns at once with an array of the right shape and dtype, and computes the values when its
inputs are ready. Python's operators and NumPy's ufuncs on float-array arrays call these ops. Use
`variable` and `grad` for gradients, and `Op` to define your own op.
"""

from float_array.ops import methods as _methods  # noqa: F401  # gives arrays their operators
from float_array.ops.autodiff import grad, stop_gradient, variable
from float_array.ops.elementwise import (
    add,
    astype,
    divide,
    exp,
    log,
    maximum,
    mod,
    multiply,
    negative,
    power,
    sqrt,
    subtract,
    tanh,
    where,
)
from float_array.ops.matmul import matmul
from float_array.ops.op import Op, dispatch
from float_array.ops.reductions import max, mean, sum

__all__ = [
    "Op",
    "add",
    "astype",
    "dispatch",
    "divide",
    "exp",
    "grad",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "mod",
    "multiply",
    "negative",
    "power",
    "sqrt",
    "stop_gradient",
    "subtract",
    "sum",
    "tanh",
    "variable",
    "where",
]
