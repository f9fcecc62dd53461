"""One number that takes passes over whole sources, such as an angle or a threshold.

Small remote inputs that every block of a large result needs, such as a LoRA's factors.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled, run_on_new_thread, run_shielded
from float_array._runtime.once import Once
from float_array.base.dtypes import DType, NDArray
from float_array.base.regions import Region, chunk_shape_of, full_region, relative_to, split_by_grid
from float_array.kernels.merges import Scan
from float_array.sources.base import (
    BLOCK_SIZE,
    MAX_BLOCK_BYTES,
    ReadHints,
    Source,
    read_region,
    slice_region,
    wait_resolved,
)
from float_array.sources.scan import ScanItem, scan

_MAX_INPUT_BYTES = 16 << 20
_CACHE_BYTES = 32 << 20

_cache: OrderedDict[bytes, NDArray] = OrderedDict()  # the downloaded inputs, oldest first


class CachedScalar(Source):
    """The 0-d value `fn(scan)`, of frozen inputs of one shape that is not empty.

    The first read works it out, and any others wait for that. If it fails or is given up, the next
    read tries anew.
    """

    def __init__(self, fn: Callable[[Scan], Any], inputs: Sequence[Source], dtype: DType) -> None:
        super().__init__((), dtype, inputs)
        self.hints = ReadHints(depth=self.hints.depth)  # its inputs are read only once
        self._fn, self._inputs = fn, inputs
        self._once = Once()
        self._value: NDArray | None = None

    def read(self, region: Region) -> NDArray:
        if self._value is None:
            cache = _scalar_cache(self._once.key)

            def compute() -> NDArray:
                value = np.array(self._fn(partial(_scan, self._inputs)), self.dtype)
                return cache.setdefault("value", value)

            # The caller may be inside a parallel loop, where a nested loop gets only one thread.
            self._value = run_on_new_thread(self._once.get, partial(cache.get, "value"), compute)
        return self._value


@lru_cache(maxsize=1024)
def _scalar_cache(key: bytes) -> dict[str, NDArray]:
    """Return the cache that all copies of one `CachedScalar` in this process share.

    A worker may unpickle a new copy for every chunk, and must not compute the value each time.
    """
    return {}


def _scan(inputs: Sequence[Source], visit: Callable[..., object]) -> None:
    """The blocks depend on the shape alone, so that sums over them round alike for any source."""
    sources = list(map(wait_resolved, inputs))
    shape = sources[0].shape
    block = chunk_shape_of(shape, BLOCK_SIZE)
    # What is slow to read in small boxes is read for many blocks at once.
    room = MAX_BLOCK_BYTES // sum(source.dtype.itemsize for source in sources)
    wide = chunk_shape_of(
        shape, max(BLOCK_SIZE, min(room, max(source.hints.block_size for source in sources)))
    )
    wide = tuple(w if w == n else w - w % b for w, b, n in zip(wide, block, shape, strict=True))

    def visit_blocks(_: None, region: Region, *values: NDArray) -> None:
        for part in split_by_grid(region, block):
            check_cancelled()
            visit(*[np.atleast_1d(x[relative_to(part, region)]) for x in values])

    scan([ScanItem("", sources, block_shape=wide)], visit_blocks, will_reread=True)




def cache_if_remote(source: Source) -> Source:
    """The same values, fetched once for as long as they are in use, if they are remote."""
    is_small = 0 < source.nbytes <= _MAX_INPUT_BYTES
    return CachedRemote(source) if source.hints.is_remote and source.frozen and is_small else source


class CachedRemote(Source):
    def __init__(self, source: Source) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._source, self._once = source, Once()
        weakref.finalize(self, _cache.pop, self._once.key, None).atexit = False

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        if self._once.key not in _cache:
            yield self._source, full_region(self.shape)

    def read(self, region: Region) -> NDArray:
        values = self._once.get(partial(_cache.get, self._once.key), self._download)
        return slice_region(values, region)

    def _download(self) -> NDArray:
        values = _cache[self._once.key] = read_region(self._source, full_region(self.shape))
        with suppress(KeyError):  # another thread emptied the cache
            while sum(x.nbytes for x in [*_cache.values()]) > _CACHE_BYTES or len(_cache) > 64:
                _cache.popitem(last=False)
        return values
