"""Large buffers that are used again once nobody holds them. The cache itself is in buffers.c."""

import ctypes
from contextvars import Context
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object
from functools import cache
from importlib import import_module

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.kernels.native.loader import compiled
from float_array.system.process import on_fork

MIN_CACHED_BYTES = 4 << 20  # malloc recycles smaller ones well enough

_SET_HANDLER = 304  # the place of PyDataMem_SetHandler in NumPy's C API, which only ever grows


def allocate_cached(nbytes: int) -> NDArray | None:
    """Aligned bytes that own their memory, and leave it to the cache. None if there is no cache."""
    library = compiled()
    # A context can be entered only once at a time, so each call takes a copy.
    return None if library is None else _context(library).copy().run(np.empty, nbytes, np.uint8)


@cache
def _context(library: ctypes.CDLL) -> Context:
    """One in which NumPy uses our allocator. Everywhere else it keeps its own."""
    python = ctypes.pythonapi
    wrap = PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", python))
    unwrap = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))
    api = unwrap(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    set_handler = PYFUNCTYPE(py_object, py_object)(
        ctypes.cast(api, ctypes.POINTER(c_void_p))[_SET_HANDLER]
    )
    context = Context()
    context.run(set_handler, wrap(library.allocator, library.capsule_name, None))
    # Or parent and child would each pin the pages, and copy them in order to overwrite them.
    on_fork(before=library.forget_buffers)
    return context
