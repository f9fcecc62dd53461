"""The gradient rules (vector-Jacobian products) of the elementwise ops, as a table.

Each op has one rule for each input. A rule is NumPy code that runs on blocks of ndarrays, in at
least float32. Its parameter names say which arrays it reads, and only those are saved for the
backward pass: `g` is the gradient of the result, `x`, `y` and `z` are the inputs, and `out` is the
result.
"""

from collections.abc import Callable
from math import log, pi
from typing import Any

import numpy as np

from float_array.base.dtypes import NDArray

Rule = Callable[..., Any]

_POSITIONS = {"x": 0, "y": 1, "z": 2, "out": -1}


def identity(g: NDArray) -> NDArray:
    return g


def _masked(g: NDArray, mask: NDArray) -> NDArray:
    """Return `np.where(mask, g, 0)`. Multiplying the bits is branch-free, so much faster."""
    if g.itemsize > 8:
        return np.where(mask, g, 0)
    result: NDArray = np.asarray(g.view(f"i{g.itemsize}") * mask).view(g.dtype)
    return result


def _unless_lost(g: NDArray, loses: NDArray, ties: NDArray) -> NDArray:
    """Return the gradient for one input of maximum or minimum, given the output's gradient `g`.

    It is 0 where the other input was chosen (`loses`), `g / 2` where both are equal (`ties`), and
    `g` elsewhere.
    """
    return _masked(np.where(ties, g / 2, g) if ties.any() else g, ~loses)


# A rule of None means that the gradient for that input is zero.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (identity, identity),
    "subtract": (identity, lambda g: -g),
    "multiply": (lambda g, y: g * y, lambda g, x: g * x),
    "divide": (lambda g, y: g / y, lambda g, x, y: -g * (x / y / y)),
    "power": (
        lambda g, x, y: _masked(np.asarray(g * (y * x ** (y - 1))), y != 0),
        lambda g, x, y: _masked(np.asarray(g * (x**y * np.log(x))), (x != 0) | (y < 0)),
    ),
    "mod": (identity, lambda g, x, y: -g * (x // y)),
    "fmod": (identity, lambda g, x, y: -g * np.copysign(abs(x) // abs(y), x / y)),
    "maximum": (
        lambda g, x, y: _unless_lost(g, x < y, x == y),
        lambda g, x, y: _unless_lost(g, y < x, x == y),
    ),
    "minimum": (
        lambda g, x, y: _unless_lost(g, x > y, x == y),
        lambda g, x, y: _unless_lost(g, y > x, x == y),
    ),
    "fmax": (
        lambda g, x, y: _masked(g, (x >= y) | np.isnan(y)),
        lambda g, x, y: _masked(g, ~((x >= y) | np.isnan(y))),
    ),
    "fmin": (
        lambda g, x, y: _masked(g, (x <= y) | np.isnan(y)),
        lambda g, x, y: _masked(g, ~((x <= y) | np.isnan(y))),
    ),
    "where": (None, lambda g, x: _masked(g, x != 0), lambda g, x: _masked(g, x == 0)),
    "hypot": (lambda g, x, out: g * x / out, lambda g, y, out: g * y / out),
    "arctan2": (lambda g, x, y: g * y / (x * x + y * y), lambda g, x, y: -g * x / (x * x + y * y)),
    "logaddexp": (lambda g, x, y: g / (1 + np.exp(y - x)), lambda g, x, y: g / (1 + np.exp(x - y))),
    "logaddexp2": (lambda g, x, y: g / (1 + 2 ** (y - x)), lambda g, x, y: g / (1 + 2 ** (x - y))),
    "copysign": (lambda g, x, out: g * np.sign(x) * np.sign(out), None),
    "floor_divide": (None, None),
    "negative": (lambda g: -g,),
    "absolute": (lambda g, x: g * np.sign(x),),
    "reciprocal": (lambda g, out: -g * out * out,),
    "square": (lambda g, x: g * 2 * x,),
    "sqrt": (lambda g, out: g / (2 * out),),
    "cbrt": (lambda g, out: g / (3 * out * out),),
    "exp": (lambda g, out: g * out,),
    "exp2": (lambda g, out: g * out * log(2),),
    "expm1": (lambda g, out: g * (out + 1),),
    "log": (lambda g, x: g / x,),
    "log2": (lambda g, x: g / (x * log(2)),),
    "log10": (lambda g, x: g / (x * log(10)),),
    "log1p": (lambda g, x: g / (x + 1),),
    "sin": (lambda g, x: g * np.cos(x),),
    "cos": (lambda g, x: -g * np.sin(x),),
    "tan": (lambda g, out: g * (1 + out * out),),
    "arcsin": (lambda g, x: g / np.sqrt(1 - x * x),),
    "arccos": (lambda g, x: -g / np.sqrt(1 - x * x),),
    "arctan": (lambda g, x: g / (1 + x * x),),
    "sinh": (lambda g, x: g * np.cosh(x),),
    "cosh": (lambda g, x: g * np.sinh(x),),
    "tanh": (lambda g, out: g * (1 - out * out),),
    "arcsinh": (lambda g, x: g / np.hypot(x, 1),),
    "arccosh": (lambda g, x: g / np.sqrt(x * x - 1),),
    "arctanh": (lambda g, x: g / (1 - x * x),),
    "deg2rad": (lambda g: g * (pi / 180),),
    "rad2deg": (lambda g: g * (180 / pi),),
    **dict.fromkeys(["astype", "positive", "conjugate"], (identity,)),
    **dict.fromkeys(["floor", "ceil", "trunc", "rint", "round", "sign"], (None,)),
}
RULES |= {
    "float_power": RULES["power"],
    "fabs": RULES["absolute"],
    "radians": RULES["deg2rad"],
    "degrees": RULES["rad2deg"],
}


def positions_read(rule: Rule | None) -> list[int]:
    """Return the positions of the op's inputs that the gradient formula `rule` reads.

    The formula's parameter names tell: `x`, `y` and `z` give 0, 1 and 2, and `out`, the op's
    result, gives -1.
    """
    if rule is None:
        return []
    return [_POSITIONS[name] for name in rule.__code__.co_varnames[1 : rule.__code__.co_argcount]]
