"""`to_dask`, which converts an array to a Dask array."""

import os
from typing import Any

import numpy as np

from float_array._runtime.imports import require_extra
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.base.dtypes import NDArray
from float_array.sources.foreign.convert import as_source
from float_array.sources.materialize import snapshot
from float_array.workers.lazy_pickle import LazyPickle


class _Sliceable:
    """Wraps an array for `dask.array.from_array`, so that each Dask task reads only its slice.

    A lazy array is pickled as what to read and compute, instead of as its values.
    """

    def __init__(self, array: BaseFloatArray) -> None:
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self._array: BaseFloatArray | None = array
        self._pickle = LazyPickle(array)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": None}

    def __getitem__(self, key: Any) -> NDArray:
        if self._array is None:
            self._array = self._pickle.open()
        return self._array[key].data()


def to_dask(array: Any) -> Any:
    """Convert an array to a lazy Dask array that has the same chunks.

    This function does not block and computes nothing. It copies the array only if it is not frozen.
    An array in a local file is sent to a cluster's workers by path, so they must see the same file
    system.

    Args:
        array: A FloatArray, or anything that `asarray` accepts.

    Returns:
        A `dask.array.Array` with the same shape and dtype.

    Raises:
        ModuleNotFoundError: If the `dask` extra is not installed.
    """
    dask_array = require_extra("dask.array", "dask", "to_dask()")
    array = ChunkedFloatArray(snapshot(as_source(array)))
    return dask_array.from_array(
        _Sliceable(array),
        chunks=tuple(max(1, size) for size in array.layout.chunk_shape),
        name=f"float-array-{os.urandom(16).hex()}",  # or Dask would pickle it to hash it
        asarray=False,
        fancy=False,
        meta=np.empty((0,) * array.ndim, array.dtype),
    )
