"""Lazy arrays as recipes: what to read and compute, in place of the values.

Files are named by path, so whoever follows a recipe must see the same file system. What no path
leads to, such as values in memory, travels by value.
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
    """Holds any object, and pickles the lazy arrays and sources in it as recipes.

    Unless it is `with_files`, what lies in a local file goes by value.
    """

    def __init__(self, content: Any, with_files: bool = True) -> None:
        self.content, self._with_files = content, with_files

    def __reduce__(self) -> tuple[Any, ...]:
        # A cluster has brought cloudpickle, and its users expect lambdas to travel.
        base = getattr(sys.modules.get("cloudpickle"), "Pickler", pickle.Pickler)
        stream = io.BytesIO()
        writer = type("Pickler", (_LazyPickler, base), {})(stream, pickle.HIGHEST_PROTOCOL)
        writer.unfilled, writer.with_files = [], self._with_files
        writer.dump(self.content)
        # Each source is an empty shell at first and is filled afterwards, so no graph is too deep.
        while writer.unfilled:
            source = writer.unfilled.pop()
            writer.dump((source, _state(source)))
        writer.dump(None)
        return _Written, (stream.getvalue(),)

    def open(self) -> Any:
        return self.content


class _Written(LazyPickle):
    """A recipe that has arrived. It opens its files only where it is followed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Written, (self.content,)

    def open(self) -> Any:
        reader = pickle.Unpickler(io.BytesIO(self.content))
        content = reader.load()
        while (filling := reader.load()) is not None:
            vars(filling[0]).update(filling[1])
        return content


class _LazyPickler:
    unfilled: list[Source]
    with_files: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Cell):
            return type(None), ()
        if isinstance(value, BaseFloatArray):
            return wrap, (value._fa_source,)
        if isinstance(value, Source) and (source := wait_resolved(value)) is not value:
            return itemgetter(0), ([source],)
        if isinstance(value, Source) and self._is_sent_as_recipe(value):
            self.unfilled.append(value)
            known = {"shape": value.shape, "dtype": value.dtype, "form": value.form}
            return object.__new__, (type(value),), known
        inherited = getattr(super(), "reducer_override", None)
        return NotImplemented if inherited is None else inherited(value)

    def _is_sent_as_recipe(self, source: Source) -> bool:
        return source.pickles_by_reference() and (
            self.with_files or source.hints.is_remote or not source.hints.is_stored
        )


def _state(source: Source) -> dict[str, Any]:
    """Without what it has read or mapped so far."""
    return {name: x for name, x in vars(source).items() if name not in ("cached", "readonly_view")}
