"""Getting all the values of a source: reading them, taking a snapshot, or persisting them."""

import os
import time
import weakref
from math import prod
from typing import Any

import numpy as np

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell, join
from float_array._runtime.jobs import Job, spawn_with_backpressure
from float_array._runtime.pool import shield_pool
from float_array.base.dtypes import NDArray
from float_array.base.regions import DEFAULT_MAX_CHUNK_SIZE
from float_array.kernels.memory import ALIGNMENT, Memory, as_readonly, copy_of
from float_array.sources.base import InMemory, Source, WholeSource, owned, wait_resolved
from float_array.sources.file import FileTensor
from float_array.sources.pending import LazyView, Pending, as_chunked
from float_array.sources.scan import prefetch_whole, read_all
from float_array.sources.views import View, apply_views, unwrap_views
from float_array.sources.write import Placement, write_all
from float_array.storage.file import MemoryFile
from float_array.storage.local_file import LocalFile, checking_each_file_once

_MIN_READ_SECONDS = 0.02  # lets timeout=0 succeed for a small array that is not in memory
_FEW_ARRAYS = 8

_timed_out_reads: weakref.WeakKeyDictionary[Source, Cell[NDArray]] = weakref.WeakKeyDictionary()


def values_of(source: Source) -> NDArray:
    """Return all the values of a source as a read-only ndarray, blocking until they are ready.

    The ndarray may be the source's cached one. Give users only a view of it, because they could
    assign to its `shape`.
    """
    source = source.resolve_nowait() if source.pending is None else wait_resolved(source)
    values = source.peek()
    if values is None and (values := _read_if_whole(source)) is None:
        values = as_readonly(read_all(source), True)
        if source.hints.is_stored and source.frozen:
            values = vars(source).setdefault("cached", values)
    return values


def _read_if_whole(source: Source) -> NDArray | None:
    """Return all values of a source that cannot be read in parts, such as a user's array class.

    A view of such a source works too, if it needs no copy. For any other source, the result is
    None.
    """
    root, views = unwrap_views(source)
    if (resolved := wait_resolved(root)) is not root:
        values = resolved.peek()
        return apply_views(views, _read_if_whole(resolved) if values is None else values)
    return apply_views(views, root.read_whole()) if isinstance(root, WholeSource) else None


def values_within(source: Source, timeout: float) -> NDArray:
    """Return all the values of a source, or raise TimeoutError after `timeout` seconds.

    A read that times out continues in the background. If the source is frozen, the next call waits
    for that read and does not start another.
    """
    deadline = time.monotonic() + timeout
    source = wait_resolved(source, timeout)
    if (values := source.peek()) is not None:
        return values
    job = _timed_out_reads.pop(source, None) if source.frozen else None
    job = job or _TimedRead(values_of, (source,)).repeat_after_fork().after(None)
    try:
        return job.result(max(deadline - time.monotonic(), _MIN_READ_SECONDS))
    except TimeoutError:
        if job.done:
            return job.result()
        _timed_out_reads[source] = job
        raise TimeoutError(f"The values were not read or computed within {timeout} s.") from None


class _TimedRead(Job[NDArray]):
    """The background read for `data(timeout=...)`. The interpreter does not wait for it at exit."""

    _pool = shield_pool


def values_of_all(sources: list[Source]) -> list[NDArray]:
    """Return a new read-only view of each source's values, downloading remote ones concurrently."""
    remote = [source for source in sources if source.hints.is_remote]
    if not remote and len(sources) <= _FEW_ARRAYS:  # even an empty prefetcher slows a small call
        return [values_of(source).view() for source in sources]
    with prefetch_whole(remote), checking_each_file_once():
        return [values_of(source).view() for source in sources]


def snapshot(source: Source, on_host: bool = False) -> Source:
    """Return a frozen source with the current values, copying them unless they are already frozen.

    With `on_host`, a GPU tensor is copied to host memory, so the copy takes no GPU memory.
    """
    if source.frozen:
        return source
    if (copy := source.resolve_nowait().copy(on_host)) is not None:
        return copy
    if source.form == "chunked":
        return as_chunked(persist_source(source), source.max_chunk_size)
    return owned(copy_of(values_of(source)))


def materialize_source(source: Source) -> Source:
    """Return a copy of a source in memory that the library owns. The copy may still be pending."""
    frozen = snapshot(source)
    inputs = join([frozen.pending])
    if not source.frozen and inputs is None and frozen.peek() is not None:
        return frozen
    cell = spawn_with_backpressure(_copy_to_owned, frozen, after=inputs)
    return Pending(cell, source.shape, source.dtype)


def _copy_to_owned(source: Source) -> Source:
    source = source.resolve_nowait()
    if source.form == "chunked":
        return owned(read_all(source))
    is_standalone = source.form == "owned" and _owns_its_memory(source.cached)
    return source if is_standalone else owned(copy_of(values_of(source)))


def _owns_its_memory(values: NDArray | None) -> bool:
    """Return whether an ndarray is not merely a view of a larger array, a file or a buffer."""
    base: Any = values
    while type(base) is Memory or getattr(base, "base", None) is not None:
        base = base.owner if type(base) is Memory else base.base
    if values is None or not isinstance(base, np.ndarray):
        return False
    return base.nbytes <= values.nbytes + ALIGNMENT


def copy_source(source: Source) -> Source:
    """Return a snapshot that keeps no larger array or foreign buffer alive, like `ndarray.copy`.

    Values that are stored in a file, or are too large for memory, stay lazy.
    """
    if not source.frozen:
        return snapshot(source)
    resolved = source.resolve_nowait()
    if resolved.cached is not None:
        is_standalone = resolved.form != "borrowed" and _owns_its_memory(resolved.cached)
        return source if is_standalone else owned(copy_of(resolved.cached))
    root = unwrap_views(resolved)[0]
    in_memory_file = isinstance(root, FileTensor) and isinstance(root.file, MemoryFile)
    in_file = resolved.hints.is_stored and not in_memory_file
    if not isinstance(resolved, View | LazyView) or in_file:
        return source
    return materialize_source(source) if prod(source.shape) <= DEFAULT_MAX_CHUNK_SIZE else source


def persist_source(
    source: Source, on_disk: bool | None = None, folder: str | os.PathLike[str] | None = None
) -> Source:
    """Copy a source to memory or to an unnamed temporary file, and return a source for the copy.

    Blocks until the copy is complete. If `on_disk` is None, a file is used only for more than
    `DEFAULT_MAX_CHUNK_SIZE` elements. The file is created in `folder`, if given.
    """
    source = wait_resolved(source)
    if not (prod(source.shape) > DEFAULT_MAX_CHUNK_SIZE if on_disk is None else on_disk):
        return InMemory(read_all(source))
    return run_shielded(_spill, source, folder)


def _spill(source: Source, folder: str | os.PathLike[str] | None) -> Source:
    file = LocalFile.temporary(folder)
    try:
        # Write and do not memory-map, so that a full disk raises OSError and not a fatal SIGBUS.
        write_all(file.descriptor.fd, [Placement(source, 0)])
    except OSError as error:
        file.descriptor.close()  # or the traceback would keep the file, and the disk full
        error.add_note(f"persist() was writing {source.nbytes:,} bytes to {file.name}.")
        raise
    return FileTensor(file.completed(mmap=True), 0, source.shape, source.dtype, "a persisted array")
