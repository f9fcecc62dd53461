"""One number that takes passes over whole sources, such as an angle or a threshold.

Small remote inputs that every block of a large result needs, such as a LoRA's factors.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from float_array._runtime.cancel_scope import on_own_thread, sheltered, stop_if_asked
from float_array._runtime.parallel import parallel_for
from float_array._runtime.pool import CORES
from float_array._runtime.serial_queue import Turns
from float_array.base.dtypes import DType, NDArray
from float_array.base.regions import Region, chunk_shape_of, tiles, whole, within
from float_array.kernels.merges import Scan
from float_array.sources.base import BLOCK, WIDE_BYTES, Reading, Source, arrived, box_of, fetch
from float_array.sources.scan import MOST_THREADS, MOST_WIDE_PIECES, needs_of
from float_array.storage.remote.prefetch import ReadAhead

_measuring = Turns()


class Measured(Source):
    """The 0-d value `fn(scan)`, of frozen inputs of one shape that is not empty.

    The first read works it out, and any others wait for that. If it fails or is given up, the next
    read tries anew.
    """

    def __init__(self, fn: Callable[[Scan], Any], inputs: Sequence[Source], dtype: DType) -> None:
        super().__init__((), dtype, inputs)
        # Whatever its inputs take, they are read for it once.
        self.piece, self.cost, self.far, self.far_inputs = BLOCK, 0, False, ()
        self._fn, self._inputs = fn, inputs
        self._token = os.urandom(16)
        self._found: list[NDArray] = []

    def read(self, region: Region) -> NDArray:
        if not self._found:
            on_own_thread(_measuring.run_here, self._measure, None, self._token)
        return self._found[0]

    def _measure(self) -> None:
        found = self._found or _shared(self._token)
        if not found:
            found.append(np.array(self._fn(partial(_scan_ahead, self._inputs)), self.dtype))
        self._found = found


@lru_cache(maxsize=1024)
def _shared(token: bytes) -> list[NDArray]:
    """For all copies in this process: a worker may be sent the recipe anew for each chunk."""
    return []


def _scan_ahead(inputs: Sequence[Source], visit: Callable[..., object]) -> None:
    with ReadAhead([[need for x in inputs if x.far for need in needs_of(x)]], again=True):
        _scan(inputs, visit)


def _scan(inputs: Sequence[Source], visit: Callable[..., object]) -> None:
    """The blocks depend on the shape alone, so that sums over them round alike for any source."""
    sources = list(map(arrived, inputs))
    shape = sources[0].shape
    block = chunk_shape_of(shape, BLOCK)
    # What is slow to read in small boxes is read for many blocks at once.
    room = WIDE_BYTES // sum(source.dtype.itemsize for source in sources)
    wide = chunk_shape_of(shape, max(BLOCK, min(room, max(source.piece for source in sources))))
    wide = tuple(w if w == n else w - w % b for w, b, n in zip(wide, block, shape, strict=True))

    def read(box: Region) -> None:
        values = [fetch(source, box) for source in sources]
        for part in tiles(box, block):
            stop_if_asked()
            visit(*[np.atleast_1d(x[within(part, box)]) for x in values])

    threads = MOST_WIDE_PIECES if 4 * prod(wide) > room else MOST_THREADS
    parallel_for(read, tiles(whole(shape), wide), min(CORES, threads))


_MOST_BYTES = 16 << 20  # of one input
_CACHE_BYTES = 32 << 20

_cache: OrderedDict[bytes, NDArray] = OrderedDict()  # oldest first
_fetching = Turns()


def for_rereading(source: Source) -> Source:
    """The same values, fetched once for as long as they are in use, if they are remote."""
    is_small = 0 < source.nbytes <= _MOST_BYTES
    return Reread(source) if source.far and source.frozen and is_small else source


class Reread(Source):
    def __init__(self, source: Source) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._source, self._token = source, os.urandom(16)
        weakref.finalize(self, _cache.pop, self._token, None).atexit = False

    def needs(self, region: Region) -> Iterator[tuple[Source, Region]]:
        if self._token not in _cache:
            yield self._source, whole(self.shape)

    def read(self, region: Region) -> NDArray | Reading:
        found = [_cache.get(self._token)]
        if found[0] is None:
            sheltered(_fetching.run_here, partial(self._fetch, found), None, self._token)
        assert found[0] is not None
        return box_of(found[0], region)

    def _fetch(self, found: list[NDArray | None]) -> None:
        if (values := _cache.get(self._token)) is None:
            values = _cache[self._token] = fetch(self._source, whole(self.shape))
            with suppress(KeyError):
                while sum(x.nbytes for x in [*_cache.values()]) > _CACHE_BYTES or len(_cache) > 64:
                    _cache.popitem(last=False)
        found[0] = values
