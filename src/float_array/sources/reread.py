"""Small remote inputs that every block of a large result needs, such as a LoRA's factors."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from float_array._runtime.scope import sheltered
from float_array._runtime.turns import Turns
from float_array.kernels.dtypes import NDArray
from float_array.kernels.regions import Region, whole
from float_array.sources.source import Reading, Source, box_of, fetch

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
