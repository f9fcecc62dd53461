"""Sources that cache a small value which every block of a large lazy result needs."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled, run_on_new_thread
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
    """A 0-d value that takes full passes over other sources to compute, such as a norm or angle.

    The value is `fn(scan)`, where `scan(visit)` calls `visit` on every block of the inputs. The
    inputs must be frozen, non-empty and of the same shape. The first read computes the value while
    other reads wait. If that fails or is cancelled, the next read tries again.
    """

    def __init__(self, fn: Callable[[Scan], Any], inputs: Sequence[Source], dtype: DType) -> None:
        super().__init__((), dtype, inputs)
        self.hints = ReadHints(depth=self.hints.depth)  # reading the cached value costs nothing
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
    """Return the dict that caches a lazily computed scalar, such as a norm, by its `key`.

    Unpickled copies of a `CachedScalar` have the same key. So a worker process that gets a new copy
    with every chunk computes the value only once.
    """
    return {}


def _scan(inputs: Sequence[Source], visit: Callable[..., object]) -> None:
    """Call `visit` with the matching blocks of the inputs, on several threads.

    The blocks depend only on the shape, so a sum over them rounds the same for any kind of source.
    """
    sources = list(map(wait_resolved, inputs))
    shape = sources[0].shape
    block = chunk_shape_of(shape, BLOCK_SIZE)
    # Inputs that are slow to read in small blocks are read for many blocks at once.
    max_size = MAX_BLOCK_BYTES // sum(source.dtype.itemsize for source in sources)
    preferred = max(source.hints.block_size for source in sources)
    large = chunk_shape_of(shape, max(BLOCK_SIZE, min(max_size, preferred)))
    large = tuple(x if x == n else x - x % b for x, b, n in zip(large, block, shape, strict=True))

    def visit_blocks(_: None, region: Region, *values: NDArray) -> None:
        for part in split_by_grid(region, block):
            check_cancelled()
            visit(*[np.atleast_1d(x[relative_to(part, region)]) for x in values])

    scan([ScanItem("", sources, block_shape=large)], visit_blocks, will_reread=True)


def cache_if_remote(source: Source) -> Source:
    """Return a source that downloads `source` once and caches it, if it is small and remote.

    A source that is large, local or not frozen is returned unchanged.
    """
    is_small = 0 < source.nbytes <= _MAX_INPUT_BYTES
    return CachedRemote(source) if source.hints.is_remote and source.frozen and is_small else source


class CachedRemote(Source):
    """A small remote source, such as a LoRA factor, downloaded once and not once per block.

    The values stay in a bounded process-wide cache until they are evicted or this source is freed.
    """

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
