"""What `allow_inplace` leaves of an array, and the memory that it frees."""

from sys import getrefcount
from typing import NoReturn

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.errors import DonatedError
from float_array.sources.base import InMemory, Source
from float_array.sources.foreign.reachability import ALONE, COUNTS_ARE_EXACT
from float_array.sources.pending import Pending


class Donated(Source):
    """Takes the place of a source that was given up. Only the shape and the dtype are left."""

    frozen = False

    def __init__(self, former: Source, taker: str) -> None:
        super().__init__(former.shape, former.dtype)
        self._taker = taker

    def resolve_nowait(self) -> NoReturn:
        raise DonatedError(
            f"This array of shape {self.shape} was given up to {self._taker}() by allow_inplace. "
            "Use the result, or take a snapshot() before the call."
        )

    pending = property(resolve_nowait)


_ALONE_IN_A_CELL = ALONE + 1  # which has its value among its ends too


def reclaim(sources: list[Source], position: int) -> NDArray | None:
    """The writable memory of a source that has arrived, if only this list leads to it.

    Every handle, view, export and waiting reader refers to the source, to its ndarray or to one of
    that one's bases. So reference counts tell, where they are exact.
    """
    if not COUNTS_ARE_EXACT or getrefcount(sources[position]) > ALONE:
        return None
    source = sources[position]
    if isinstance(source, Pending) and getrefcount(source.pending.value) <= _ALONE_IN_A_CELL:
        source = source.pending.value
    if source.form != "owned":
        return None
    assert isinstance(source, InMemory)
    source.readonly_view = None
    if getrefcount(source.cached) > ALONE or not source.cached.flags.forc:
        return None
    chain = [source.cached]
    while chain[-1].base is not None:
        if type(chain[-1].base) is not np.ndarray or getrefcount(chain[-1].base) > ALONE:
            return None
        chain.append(chain[-1].base)
    if not chain[-1].flags.owndata:
        return None
    for values in reversed(chain):
        values.flags.writeable = True
    del source.cached  # the cell may keep this source a little longer
    return chain[0]
