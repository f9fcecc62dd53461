"""Reads a remote matrix column by column, but downloads it only once.

GPTQ and AWQ store each layer transposed, so a few rows of the weight need a part of every stored
row. Fetching those parts costs as much as downloading the layer, which may be too large for the
memory of a streaming job. So the layer is downloaded to a temporary file.
"""

import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.once import Once
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, full_region, split_by_size
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source, read_region
from float_array.sources.scan import MAX_THREADS

_MAX_FILES = 2 * MAX_THREADS  # each thread may be reading the same layer of two models
_files: OrderedDict[bytes, IO[bytes]] = OrderedDict()  # oldest first; closed when unreferenced


def download_once(matrix: BaseFloatArray) -> BaseFloatArray:
    """Return `matrix`, wrapped so that reading its columns downloads it once, if it is remote."""
    source = matrix._fa_source
    return wrap(_Downloaded(source)) if source.hints.is_remote else matrix


class _Downloaded(Source):
    """A frozen remote matrix that is copied to a temporary file when a part of a row is read."""

    def __init__(self, matrix: Source) -> None:
        super().__init__(matrix.shape, matrix.dtype, [matrix])
        self._matrix, self._once = matrix, Once()
        weakref.finalize(self, _files.pop, self._once.key, None).atexit = False

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        if self._once.key not in _files:
            yield self._matrix, region if self._has_whole_rows(region) else full_region(self.shape)

    def _has_whole_rows(self, region: Region) -> bool:
        return bool(region[1].stop - region[1].start == self.shape[1])

    def read(self, region: Region) -> ReadGenerator:
        if self._has_whole_rows(region) and self._once.key not in _files:
            return (yield self._matrix, region)
        file = self._once.get(partial(_files.get, self._once.key), self._download)
        # A new mapping for each read lets the pages leave this process's memory afterwards.
        values: NDArray = np.array(np.memmap(file, self.dtype, "r", shape=self.shape)[region])
        return values

    def _download(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        for block in split_by_size(full_region(self.shape), 4 * BLOCK_SIZE):
            check_cancelled()
            file.write(read_region(self._matrix, block).tobytes())
        file.flush()
        _files[self._once.key] = file
        with suppress(KeyError):  # another thread emptied the cache
            while len(_files) > _MAX_FILES:
                _files.popitem(last=False)
        return file
