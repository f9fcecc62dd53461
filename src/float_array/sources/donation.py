"""Donation: an array marked with `allow_inplace` lets an op reuse its memory for the result."""

from sys import getrefcount
from typing import NoReturn

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import Region
from float_array.errors import DonatedError
from float_array.sources.base import InMemory, Source
from float_array.sources.foreign.reachability import COUNTS_ARE_EXACT, UNSHARED_REFCOUNT
from float_array.sources.pending import Pending


class Donated(Source):
    """Replaces the source of an array that was donated to an op. Any use raises DonatedError.

    Only the shape and the dtype are still available.
    """

    frozen = False

    def __init__(self, original: Source, op_name: str) -> None:
        super().__init__(original.shape, original.dtype)
        self._op_name = op_name

    def resolve_nowait(self) -> NoReturn:
        raise DonatedError(
            f"This array of shape {self.shape} was donated to {self._op_name}() by allow_inplace. "
            "Use the result, or take a snapshot() before the call."
        )

    pending = property(resolve_nowait)

    def read(self, region: Region) -> NoReturn:
        self.resolve_nowait()


_UNSHARED_IN_CELL = UNSHARED_REFCOUNT + 1  # a cell's list of outcomes also refers to its value


def reclaim(sources: list[Source], position: int) -> NDArray | None:
    """Return the ndarray of `sources[position]` for an op to overwrite, or None if it is in use.

    The source must be ready, and cannot be read after its ndarray was taken. Every array, view,
    export and waiting reader refers to the source, to its ndarray or to a base of that ndarray. So
    reference counts show whether the memory is still in use. On free-threaded Python, where the
    counts are not exact, the result is always None.
    """
    if not COUNTS_ARE_EXACT or getrefcount(sources[position]) > UNSHARED_REFCOUNT:
        return None
    source = sources[position]
    if isinstance(source, Pending) and getrefcount(source.pending.value) <= _UNSHARED_IN_CELL:
        source = source.pending.value
    if source.form != "owned":
        return None
    assert isinstance(source, InMemory)
    source.readonly_view = None
    if getrefcount(source.cached) > UNSHARED_REFCOUNT or not source.cached.flags.forc:
        return None
    chain = [source.cached]
    while chain[-1].base is not None:
        is_ndarray = type(chain[-1].base) is np.ndarray  # a variable for the base would be counted
        if not is_ndarray or getrefcount(chain[-1].base) > UNSHARED_REFCOUNT:
            return None
        chain.append(chain[-1].base)
    if not chain[-1].flags.owndata:
        return None
    for values in reversed(chain):
        values.flags.writeable = True
    del source.cached  # a cell may keep this source alive a little longer
    return chain[0]
