"""Arrays that `allow_inplace` has given up, and the memory that they leave behind."""

from sys import getrefcount
from typing import Any, NoReturn

import numpy as np

from float_array.arrays.base import BaseFloatArray, Handle
from float_array.arrays.deferred import DeferredFloatArray
from float_array.arrays.owned import FloatBuffer
from float_array.errors import DonatedError
from float_array.kernels.dtypes import NDArray


class DonatedFloatArray(Handle):
    """What an array turns into when it is given up. Only its shape and dtype are left."""

    _taker: str
    _former: tuple[type, tuple[str, ...]]  # its class, and the names of its attributes

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise DonatedError(
            f"This array of shape {self._shape} was given up to {self._taker}() by allow_inplace. "
            "Use the result, or take a snapshot() before the call."
        )

    snapshot = _pending = _read = _resident = _alias = _view = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        kind, names = self._former
        if name in names or hasattr(kind, name):  # such as `future` or `chunks`
            self._refuse()
        raise AttributeError(f"A donated array has no attribute {name!r}.")

    def _state(self) -> str:
        return "donated"


def give_up(array: BaseFloatArray, taker: str) -> None:
    """Make this one handle unreadable. Its views and snapshots hold aliases, and go on."""
    if not isinstance(array, Handle) or isinstance(array, DonatedFloatArray):
        return
    state = {"_shape": array.shape, "_dtype": array.dtype, "_node": array._node}
    state |= {"_taker": taker, "_former": (type(array), tuple(vars(array)))}
    # In this order, another thread finds at each step either the values or the refusal.
    vars(array).update(state)
    array.__class__ = DonatedFloatArray
    array.__dict__ = state


class _Holder:
    def __init__(self) -> None:
        self.held = object()


# What getrefcount() says of an attribute's value that nothing else refers to.
_holder = _Holder()
_ALONE = getrefcount(_holder.held)


def reclaim(array: BaseFloatArray) -> NDArray | None:
    """The writable memory of a ready alias, if nobody else can see it. That ends the alias.

    Every view, export and other alias refers to the ndarray or to one of its bases, or, if it has
    not looked yet, to the ticket. So reference counts tell.
    """
    if type(array) is DeferredFloatArray:
        if array._ticket is None or array._trail or getrefcount(array._ticket) > _ALONE:
            return None
        array = array._cell.value
    if type(array) is not FloatBuffer:
        return None
    array._sealed = None
    if getrefcount(array._raw) > _ALONE or not array._raw.flags.forc:
        return None
    chain = [array._raw]
    while chain[-1].base is not None:
        if type(chain[-1].base) is not np.ndarray or getrefcount(chain[-1].base) > _ALONE:
            return None
        chain.append(chain[-1].base)
    if not chain[-1].flags.owndata:
        return None
    for values in reversed(chain):
        values.flags.writeable = True
    del array._raw  # the cell may keep this handle a little longer
    return chain[0]
