"""Pickles lazy arrays by reference: as what to read and compute, instead of as their values.

Files are identified by path, so the receiving process must see the same file system. Values that
have no path, such as those in memory, are pickled by value.
"""

import io
import pickle
import sys
from operator import itemgetter
from typing import Any

from float_array._runtime.cell import Cell
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.sources.base import Source, wait_resolved


class LazyPickle:
    """A wrapper that pickles the lazy arrays in any object as file paths and operations to apply.

    With `with_files=False`, arrays that are stored in local files are pickled by value instead.
    """

    def __init__(self, content: Any, with_files: bool = True) -> None:
        self.content, self._with_files = content, with_files

    def __reduce__(self) -> tuple[Any, ...]:
        # Cluster libraries import cloudpickle, and their users expect to be able to send lambdas.
        base = getattr(sys.modules.get("cloudpickle"), "Pickler", pickle.Pickler)
        stream = io.BytesIO()
        writer = type("Pickler", (_LazyPickler, base), {})(stream, pickle.HIGHEST_PROTOCOL)
        writer.unfilled, writer.with_files = [], self._with_files
        writer.dump(self.content)
        # Each source is pickled empty, and its attributes follow here. So a deep graph of sources
        # needs no recursion.
        while writer.unfilled:
            source = writer.unfilled.pop()
            writer.dump((source, _state(source)))
        writer.dump(None)
        return _ReceivedPickle, (stream.getvalue(),)

    def open(self) -> Any:
        """Return the wrapped object. After unpickling, this opens the files that it refers to."""
        return self.content


class _ReceivedPickle(LazyPickle):
    """An unpickled LazyPickle. It holds only bytes, and opens no file until `open` is called."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReceivedPickle, (self.content,)

    def open(self) -> Any:
        reader = pickle.Unpickler(io.BytesIO(self.content))
        content = reader.load()
        while (entry := reader.load()) is not None:
            vars(entry[0]).update(entry[1])
        return content


class _LazyPickler:
    """A pickler mixin that stores what a source reads and computes, if possible, not its values."""

    unfilled: list[Source]
    with_files: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Cell):
            return type(None), ()
        if isinstance(value, BaseFloatArray):
            return wrap, (value._fa_source,)
        if isinstance(value, Source) and (source := wait_resolved(value)) is not value:
            return itemgetter(0), ([source],)
        if isinstance(value, Source) and self._sends_by_reference(value):
            self.unfilled.append(value)
            attributes = {"shape": value.shape, "dtype": value.dtype, "form": value.form}
            return object.__new__, (type(value),), attributes
        inherited = getattr(super(), "reducer_override", None)
        return NotImplemented if inherited is None else inherited(value)

    def _sends_by_reference(self, source: Source) -> bool:
        return source.pickles_by_reference() and (
            self.with_files or source.hints.is_remote or not source.hints.is_stored
        )


def _state(source: Source) -> dict[str, Any]:
    """Return a source's attributes, without the values that it has cached or mapped."""
    return {name: x for name, x in vars(source).items() if name not in ("cached", "readonly_view")}
