"""Loads bridge.c, the C half of the protocol for pending tensors, and connects it to Python."""

import ctypes
import os
from ctypes import c_char_p, c_double, c_int, c_long, c_void_p, py_object
from typing import Any

import numpy as np

from float_array.kernels.native.build import SOURCE_DIR, bridge_path
from float_array.kernels.native.c_api import make_immortal, numpy_function, python_function

# The entries of the `py` table in bridge.c, in its order. "a|b" means a, or b in an older Python.
_FUNCTIONS = """
    Py_IncRef Py_DecRef PyObject_GetAttr PyObject_CallFunctionObjArgs PyObject_Type
    PyType_IsSubtype PyDict_GetItemWithError PyLong_FromLong PyFloat_FromDouble PyLong_AsLong
    PyCapsule_New
    PyCapsule_GetPointer PyErr_NoMemory PyErr_Fetch PyErr_Restore PyErr_NormalizeException
    PyErr_Clear PyErr_WriteUnraisable PyGILState_Ensure PyGILState_Release PyEval_SaveThread
    PyEval_RestoreThread PyGILState_GetThisThreadState
    PyThreadState_GetUnchecked|_PyThreadState_UncheckedGet
"""
_NUMPY_FUNCTIONS = ("PyArray_NewFromDescr", "PyArray_SetBaseObject")  # the table's last entries

_TYPES = {"o": py_object, "i": c_int, "l": c_long, "d": c_double, "s": c_char_p, "p": c_void_p}
_SIGNATURES = {
    "open": (None, ""),
    "close": (c_int, ""),
    "api": (py_object, ""),
    "export_ready": (py_object, "ooo"),
    "export_pending": (py_object, "ooooipl"),
    "set_outcome": (c_int, "oios"),
    "wait": (c_int, "od"),
    "error": (c_char_p, "o"),
    "cancel": (None, "o"),
    "subscribe": (c_int, "oo"),
    "values": (py_object, "ooo"),
}


def load_bridge() -> Any:
    """Return the bridge library, whose functions are called with the GIL held.

    Raises ImportError if the library was not compiled.
    """
    try:
        library = ctypes.PyDLL(bridge_path())
    except OSError:
        raise ImportError(
            "Sharing arrays with C or C++ needs the compiled part of float-array, which this "
            "installation lacks. Install gcc or clang, and run: "
            f"python {os.path.join(SOURCE_DIR, 'build.py')}"
        ) from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, f"bridge_{name}")
        function.restype, function.argtypes = result, [_TYPES[letter] for letter in arguments]
    addresses = [*map(python_function, _FUNCTIONS.split()), *map(numpy_function, _NUMPY_FUNCTIONS)]
    (c_void_p * len(addresses)).in_dll(library, "py")[:] = [*addresses]
    ctypes.c_size_t.in_dll(library, "object_header_size").value = object.__basicsize__
    set_objects(library, **{"None": None, "True": True}, ndarray_type=np.ndarray)
    library.bridge_open()
    return library


def set_objects(library: Any, **objects: object) -> None:
    """Set global variables of bridge.c to Python objects, which are then never freed."""
    for name, value in objects.items():
        make_immortal(value)
        c_void_p.in_dll(library, name).value = id(value)
