"""All the values of a source: at hand, as they are now, or kept for good."""

import os
from contextlib import nullcontext
from math import prod
from typing import Any

import numpy as np

from float_array._runtime.backlog import spawn_paced
from float_array._runtime.cell import join
from float_array._runtime.scope import sheltered
from float_array.kernels.dtypes import NDArray
from float_array.kernels.memory import copy_of, seal
from float_array.kernels.regions import DEFAULT_BUDGET
from float_array.sources.ahead import read_ahead_to_keep
from float_array.sources.pending import Pending, as_chunked
from float_array.sources.source import InMemory, Source, arrived, owned
from float_array.sources.stored import FileTensor
from float_array.sources.streaming import read_all
from float_array.sources.writing import Placement, write_all
from float_array.storage.files import FileHandle, OpenFile
from float_array.storage.mapping import Descriptor


def values_of(source: Source) -> NDArray:
    """Sealed, and not to be handed out, since an ndarray's shape can be assigned to. Waits."""
    source = source.settled() if source.pending is None else arrived(source)
    values = source.at_once()
    if values is None:
        values = seal(read_all(source), True)
        if source.stored and source.frozen:
            values = vars(source).setdefault("kept", values)
    return values


def values_of_all(sources: list[Source]) -> list[NDArray]:
    """Those of each, as ndarrays of the caller's own. What is far is fetched together."""
    far = [source for source in sources if source.far]
    with read_ahead_to_keep(far) if far else nullcontext():  # even an empty plan slows a small call
        return [values_of(source).view() for source in sources]


def snapshot(source: Source, on_host: bool = False) -> Source:
    """The values of now, frozen. With `on_host`, a copy takes no memory on a GPU."""
    if source.frozen:
        return source
    if (copy := source.settled().copy(on_host)) is not None:
        return copy
    if source.form == "chunked":
        return as_chunked(persisted(source), source.budget)
    return owned(copy_of(values_of(source)))


def materialized(source: Source) -> Source:
    """A pending copy in memory that we own."""
    frozen = snapshot(source)
    inputs = join([frozen.pending])
    if not source.frozen and inputs is None and frozen.resident() is not None:
        return frozen
    return Pending(spawn_paced(_in_own_memory, frozen, after=inputs), source.shape, source.dtype)


def _in_own_memory(source: Source) -> Source:
    source = source.settled()
    if source.form == "chunked":
        return owned(read_all(source))
    # A worker's result or an adopted array may be a window on a file or a foreign buffer.
    base: Any = source.kept
    while base is not None and isinstance(base.base, np.ndarray):
        base = base.base
    ours = source.form == "owned" and base.base is None
    return source if ours else owned(copy_of(values_of(source)))


def persisted(
    source: Source, on_disk: bool | None = None, folder: str | os.PathLike[str] | None = None
) -> Source:
    """A copy in memory or in a file with no name; by default, whichever suits its size. Waits."""
    source = arrived(source)
    if not (prod(source.shape) > DEFAULT_BUDGET if on_disk is None else on_disk):
        return InMemory(read_all(source))
    return sheltered(_spill, source, folder)


def _spill(source: Source, folder: str | os.PathLike[str] | None) -> Source:
    file = OpenFile.temporary(folder)
    try:
        # Written, not mapped: a full disk is then an error, not a bus error.
        write_all(file.descriptor.fd, [Placement(source, 0)])
    except OSError as error:
        file.descriptor.close()  # the traceback would keep the disk full
        error.add_note(f"persist() was writing {source.nbytes:,} bytes to {file.name}.")
        raise
    filled = OpenFile(FileHandle(Descriptor(os.dup(file.descriptor.fd))), file.path, mmap=True)
    return FileTensor(filled, 0, source.shape, source.dtype, "a persisted array")
