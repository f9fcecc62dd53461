"""The compiled loops that are in use, loaded when they are first needed.

They are called through ctypes, which lets go of the GIL and ties them to no version of Python.
"""

import ctypes
import os
from ctypes import c_double, c_int, c_ssize_t, c_void_p
from functools import cache

from float_array._runtime.messages import warn
from float_array.base.dtypes import NDArray
from float_array.kernels.native.build import HERE, LEVELS, is_stale, library_paths

VARIABLE = "FLOAT_ARRAY_KERNELS"
NUMPY_FALLBACK = "numpy"

_SLOW = f"NumPy kernels. To compile quicker ones, run: python {os.path.join(HERE, 'build.py')}"

_TYPES = {"p": c_void_p, "n": c_ssize_t, "d": c_double}
_SIGNATURES = {
    "cast": (c_int, "ppppn"),
    "weighted_sum": (c_int, "pnnppn"),
    "tally": (None, "ppppnddp"),
    "summarize": (None, "ppnp"),
    "count_digits": (c_int, "ppppnnnp"),
    "add_deltas": (c_int, "pnppndppn"),
    "transpose": (None, "npnpnnn"),
    "find_changes": (c_ssize_t, "nppnpp"),
    "apply_changes": (None, "npppn"),
    "forget_buffers": (None, ""),
}


@cache
def levels() -> dict[str, str]:
    """The path of each library that is built and that this processor runs, the quickest last."""
    paths = library_paths()
    try:
        count = ctypes.CDLL(paths["portable"]).count_levels()
    except OSError:  # not built, or built for another system
        return {}
    return dict(list(paths.items())[:count])


@cache
def level() -> str:
    """What is in use. Raises ValueError if the environment asks for what is not here."""
    usable = [NUMPY_FALLBACK, *levels()]
    wanted = os.environ.get(VARIABLE) or usable[-1]
    if not os.environ.get(VARIABLE) and is_stale():
        warn(f"The kernels' C source has changed since it was compiled, so these are {_SLOW}")
    if wanted not in usable:
        why = "is not built, or not for this processor" if wanted in LEVELS else "is unknown"
        raise ValueError(
            f"{VARIABLE} is {wanted!r}, which {why}. Unset it, or choose from: {', '.join(usable)}."
        )
    return wanted


def describe_kernels() -> str:
    """What is in use, and why if it is not compiled."""
    if level() != NUMPY_FALLBACK:
        return f"compiled kernels ({level()})"
    if levels():
        return f"NumPy kernels, as {VARIABLE} asks"
    return _SLOW


def pointer(array: NDArray) -> int | None:
    """`array.ctypes.data` of an ndarray in a fifth of the time, read as NumPy's C API reads it."""
    return c_void_p.from_address(id(array) + object.__basicsize__).value


def compiled() -> ctypes.CDLL | None:
    """The loops, or None if their NumPy twins are in use."""
    return None if level() == NUMPY_FALLBACK else load(levels()[level()])


@cache
def load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, [_TYPES[letter] for letter in arguments]
    return library
