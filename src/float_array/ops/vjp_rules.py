"""The gradients of the elementwise ops, as a table of NumPy code.

An op has one rule for each input. A rule names what it reads, and only that is kept for it: the
arriving gradient `g`, the inputs `x`, `y` and `z`, and the result `out`. It runs on blocks of
ndarrays, in float32 at least.
"""

from collections.abc import Callable
from math import log, pi
from typing import Any

import numpy as np

from float_array.base.dtypes import NDArray

Rule = Callable[..., Any]

NAMES = {"x": 0, "y": 1, "z": 2, "out": -1}


def same(g: NDArray) -> NDArray:
    return g


def _only(g: NDArray, mask: NDArray) -> NDArray:
    """`where(mask, g, 0)`, several times faster, since it has no branch to predict."""
    if g.itemsize > 8:
        return np.where(mask, g, 0)
    kept: NDArray = np.asarray(g.view(f"i{g.itemsize}") * mask).view(g.dtype)
    return kept


def _winner(g: NDArray, loses: NDArray, ties: NDArray) -> NDArray:
    return _only(np.where(ties, g / 2, g) if ties.any() else g, ~loses)


# None stands for a gradient of zero.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (same, same),
    "subtract": (same, lambda g: -g),
    "multiply": (lambda g, y: g * y, lambda g, x: g * x),
    "divide": (lambda g, y: g / y, lambda g, x, y: -g * (x / y / y)),
    "power": (
        lambda g, x, y: _only(np.asarray(g * (y * x ** (y - 1))), y != 0),
        lambda g, x, y: _only(np.asarray(g * (x**y * np.log(x))), (x != 0) | (y < 0)),
    ),
    "mod": (same, lambda g, x, y: -g * (x // y)),
    "fmod": (same, lambda g, x, y: -g * np.copysign(abs(x) // abs(y), x / y)),
    "maximum": (
        lambda g, x, y: _winner(g, x < y, x == y),
        lambda g, x, y: _winner(g, y < x, x == y),
    ),
    "minimum": (
        lambda g, x, y: _winner(g, x > y, x == y),
        lambda g, x, y: _winner(g, y > x, x == y),
    ),
    "fmax": (
        lambda g, x, y: _only(g, (x >= y) | np.isnan(y)),
        lambda g, x, y: _only(g, ~((x >= y) | np.isnan(y))),
    ),
    "fmin": (
        lambda g, x, y: _only(g, (x <= y) | np.isnan(y)),
        lambda g, x, y: _only(g, ~((x <= y) | np.isnan(y))),
    ),
    "where": (None, lambda g, x: _only(g, x != 0), lambda g, x: _only(g, x == 0)),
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
    **dict.fromkeys(["astype", "positive", "conjugate"], (same,)),
    **dict.fromkeys(["floor", "ceil", "trunc", "rint", "round", "sign"], (None,)),
}
RULES |= {
    "float_power": RULES["power"],
    "fabs": RULES["absolute"],
    "radians": RULES["deg2rad"],
    "degrees": RULES["rad2deg"],
}


def reads(rule: Rule | None) -> list[int]:
    """The positions of the inputs that a rule reads, in its order; -1 for the result."""
    if rule is None:
        return []
    return [NAMES[name] for name in rule.__code__.co_varnames[1 : rule.__code__.co_argcount]]
