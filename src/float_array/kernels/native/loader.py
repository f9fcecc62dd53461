"""Selects and loads the library of compiled C loops, on first use.

The loops are called through ctypes, which releases the GIL and works with any version of Python.
"""

import ctypes
import os
from ctypes import c_double, c_int, c_ssize_t, c_void_p
from functools import cache

from float_array._runtime.messages import warn
from float_array.kernels.native.build import LEVELS, SOURCE_DIR, is_stale, library_paths

ENV_VAR = "FLOAT_ARRAY_KERNELS"
NUMPY_FALLBACK = "numpy"

_BUILD_HINT = (
    f"NumPy kernels. To compile faster ones, run: python {os.path.join(SOURCE_DIR, 'build.py')}"
)

_TYPES = {"p": c_void_p, "n": c_ssize_t, "d": c_double}
_SIGNATURES = {
    "cast": (c_int, "ppppn"),
    "weighted_sum": (c_int, "pnnppn"),
    "diff_stats": (None, "ppppnddp"),
    "summarize": (None, "ppnp"),
    "count_digits": (c_int, "ppppnnnp"),
    "add_deltas": (c_int, "pnppndppn"),
    "decode_nibbles": (c_int, "pnnnppppnnnpp"),
    "transpose": (None, "npnpnnn"),
    "find_changes": (c_ssize_t, "nppnpp"),
    "apply_changes": (None, "npppn"),
    "group_maxima": (None, "pnnnnp"),
    "round_scaled": (None, "pnnnnpnnp"),
    "decode_integers": (c_int, "pppp"),
    "repack_awq": (None, "ppnn"),
    "forget_buffers": (None, ""),
}


@cache
def levels() -> dict[str, str]:
    """Return the path of each compiled kernel library that this CPU can run, the fastest last.

    The keys are the names of instruction sets, such as "avx2".
    """
    paths = library_paths()
    try:
        count = ctypes.CDLL(paths["portable"]).count_levels()
    except OSError:  # not built, or built for another system
        return {}
    return dict(list(paths.items())[:count])


@cache
def level() -> str:
    """Return the kernels' instruction set, such as "avx2", or "numpy" for the NumPy fallback.

    Raises ValueError if FLOAT_ARRAY_KERNELS names a level that is not available.
    """
    usable = [NUMPY_FALLBACK, *levels()]
    wanted = os.environ.get(ENV_VAR) or usable[-1]
    if not os.environ.get(ENV_VAR) and is_stale():
        warn(f"The kernels' C source has changed since it was compiled, so these are {_BUILD_HINT}")
    if wanted not in usable:
        why = "is not built, or not for this processor" if wanted in LEVELS else "is unknown"
        raise ValueError(
            f"{ENV_VAR} is {wanted!r}, which {why}. Unset it, or choose from: {', '.join(usable)}."
        )
    return wanted


def describe_kernels() -> str:
    """Return a phrase that says which kernels are in use, and why if they are not compiled."""
    if level() != NUMPY_FALLBACK:
        return f"compiled kernels ({level()})"
    if levels():
        return f"NumPy kernels, as {ENV_VAR} asks"
    return _BUILD_HINT


def compiled() -> ctypes.CDLL | None:
    """Return the library of C loops, or None if the NumPy fallback is in use."""
    return None if level() == NUMPY_FALLBACK else load(levels()[level()])


@cache
def load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, [_TYPES[letter] for letter in arguments]
    return library
