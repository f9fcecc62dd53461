"""Lazy arrays as recipes: what to read and compute, in place of the values.

Files are named by path, so whoever follows a recipe must see the same file system. What no path
leads to, such as values in memory, travels by value.
"""

import io
import os
import pickle
import sys
from typing import Any

from float_array._runtime.cell import Cell
from float_array._runtime.text import printable
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.owned import own
from float_array.arrays.pickling import by_value
from float_array.chunks.array import ChunkedFloatArray, source_of
from float_array.chunks.files import OpenFile
from float_array.chunks.source import InMemory, Source
from float_array.chunks.streaming import read_all
from float_array.errors import FormatError
from float_array.kernels.dtypes import NDArray


class Recipe:
    """Holds any object, and pickles the lazy arrays and sources in it as recipes."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        # A cluster has brought cloudpickle, and its users expect lambdas to travel.
        base = getattr(sys.modules.get("cloudpickle"), "Pickler", pickle.Pickler)
        stream = io.BytesIO()
        writer = type("Writer", (_Writer, base), {})(stream, pickle.HIGHEST_PROTOCOL)
        writer.unfilled = []
        writer.dump(self.content)
        # Each source is an empty shell at first and is filled afterwards, so no graph is too deep.
        while writer.unfilled:
            source = writer.unfilled.pop()
            writer.dump((source, _state(source)))
        writer.dump(None)
        return _Written, (stream.getvalue(),)

    def open(self) -> Any:
        return self.content


class _Written(Recipe):
    """A recipe that has arrived. It opens its files only where it is followed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Written, (self.content,)

    def open(self) -> Any:
        reader = pickle.Unpickler(io.BytesIO(self.content))
        content = reader.load()
        while (filling := reader.load()) is not None:
            vars(filling[0]).update(filling[1])
        return content


class _Writer:
    unfilled: list[Source]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Cell):
            return type(None), ()
        if isinstance(value, OpenFile):
            return _reopen, (os.path.realpath(value.path), _version(value), os.uname().nodename)
        if isinstance(value, BaseFloatArray) and isinstance(value._concrete(), ChunkedFloatArray):
            return ChunkedFloatArray, (source_of(value),)
        if isinstance(value, Source):
            if (values := _unnamed_values(value)) is not None:
                return _in_memory, by_value(own(values), pickle.HIGHEST_PROTOCOL)
            self.unfilled.append(value)
            return object.__new__, (type(value),), {"shape": value.shape, "dtype": value.dtype}
        inherited = getattr(super(), "reducer_override", None)
        return NotImplemented if inherited is None else inherited(value)


def _unnamed_values(source: Source) -> NDArray | None:
    """The values of a source that no other process could read for itself."""
    if isinstance(source, InMemory):
        return source.kept
    files = [value for value in vars(source).values() if isinstance(value, OpenFile)]
    return None if all(map(_is_at_its_path, files)) else read_all(source)


def _state(source: Source) -> dict[str, Any]:
    """Without what it has read or mapped so far."""
    state = dict(vars(source))
    state.pop("kept", None)
    state.update({name: None for name in ("_view", "_program") if name in state})
    return state


def _in_memory(restore: Any, arguments: tuple[Any, ...]) -> Source:
    return InMemory(restore(*arguments).data())


def _version(file: OpenFile) -> tuple[int, int, int]:
    status = file.descriptor.status
    return status.st_size, status.st_mtime_ns, status.st_ino


def _is_at_its_path(file: OpenFile) -> bool:
    try:
        return os.path.samestat(os.stat(file.path), file.descriptor.status)
    except OSError:
        return False


def _reopen(path: str, version: tuple[int, int, int], host: str) -> OpenFile:
    try:
        file = OpenFile.open(path, mmap=False)
    except FileNotFoundError as error:
        error.add_note(f"A worker on {os.uname().nodename} needs this file, at the same path.")
        raise
    compared = (
        3 if host == os.uname().nodename else 2
    )  # some mounts number inodes anew on each host
    if _version(file)[:compared] != version[:compared]:
        raise FormatError(
            f"{printable(path)} is no longer the file that was loaded, so a worker cannot read it. "
            "Load it again."
        )
    return file
