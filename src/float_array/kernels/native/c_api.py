"""Finds the functions of Python's and NumPy's C APIs, since our C code links against neither."""

import ctypes
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object
from importlib import import_module

# Indices in NumPy's API table. NumPy's ABI fixes them, and a test compares them with its header.
NUMPY_FUNCTIONS = {
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
    "PyDataMem_SetHandler": 304,
}

# Separate prototypes, because the functions on `ctypes.pythonapi` are shared with other libraries.
capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
new_capsule = PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
make_immortal = PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))


def python_function(names: str) -> int | None:
    """Return the address of a function of Python. "a|b" means a, or b in an older Python."""
    name = next(name for name in names.split("|") if hasattr(ctypes.pythonapi, name))
    return ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p).value


def numpy_function(name: str) -> int:
    """Return the address of a function of NumPy that is listed in `NUMPY_FUNCTIONS`."""
    table = capsule_pointer(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    return int(ctypes.cast(table, ctypes.POINTER(c_void_p))[NUMPY_FUNCTIONS[name]])
