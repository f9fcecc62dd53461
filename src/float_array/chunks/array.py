"""The array that stands for a source."""

import enum
import os
from collections.abc import Hashable, Iterator
from typing import Any

from float_array._runtime.cell import Cell
from float_array._runtime.scope import sheltered
from float_array._runtime.text import size_text
from float_array._runtime.turns import Turns
from float_array.arrays.base import BaseFloatArray, Handle
from float_array.arrays.mapping import Descriptor
from float_array.arrays.owned import own
from float_array.arrays.views import Step, Trail, outline
from float_array.chunks.files import FileTensor, OpenFile
from float_array.chunks.layout import DEFAULT_BUDGET, ChunkLayout, Region
from float_array.chunks.source import InMemory, Reading, Source
from float_array.chunks.streaming import Placement, read_all, write_all
from float_array.chunks.views import take_step
from float_array.kernels.dtypes import NDArray, as_dtype
from float_array.kernels.memory import seal

DEFAULT_CHUNK_BYTES = 4 << 20

_new = object.__new__
_builds = Turns()


class StorageLevel(enum.Enum):
    """Where a chunked array keeps its values."""

    MEMORY = "memory"
    MEMORY_AND_DISK = "memory and disk"


class ChunkedFloatArray(Handle):
    """An array that is read or computed piece by piece, when its values are asked for.

    Get one from `load`, `chunked`, `from_chunks`, `blockwise`, `concatenate` or `stack`. Its views
    are lazy too. `data()` builds the whole array: a computed one each time, a stored one once.
    """

    _trail: Trail[Source] | None = None

    def __init__(self, source: Source, max_chunk_size: int | None = None) -> None:
        self._root = source
        self._shape, self._dtype = source.shape, source.dtype
        if max_chunk_size is None:
            max_chunk_size = DEFAULT_CHUNK_BYTES // source.dtype.itemsize
        else:
            ChunkLayout((), max_chunk_size)  # checks it
        self._budget = max_chunk_size

    @property
    def frozen(self) -> bool:
        return self._root.frozen

    @property
    def layout(self) -> ChunkLayout:
        return ChunkLayout(self._shape, self._budget)

    @property
    def storage_level(self) -> StorageLevel:
        return StorageLevel.MEMORY_AND_DISK if self._root.stored else StorageLevel.MEMORY

    def chunks(self) -> Iterator[tuple[Region, NDArray]]:
        """Each region of the layout with its read-only values, one at a time. Waits."""
        source = self.wait()._source()
        for region in self.layout.regions():
            yield region, seal(read_all(source, region), True)

    def describe(self) -> str:
        """The shape, chunk shape, grid and storage, as text. Reads nothing."""
        layout = self.layout
        return (
            f"shape        {self._shape}, {self._dtype}, {size_text(self.nbytes)}\n"
            f"chunk shape  {layout.chunk_shape}\n"
            f"chunk grid   {layout.chunk_grid}, {layout.num_chunks:,} in all\n"
            f"storage      {self.storage_level.name} ({self._state()})"
        )

    def persist(
        self, storage: StorageLevel | None = None, directory: str | os.PathLike[str] | None = None
    ) -> "ChunkedFloatArray":
        """Compute the values now, once, and keep them. Waits; raises OSError if the disk is full.

        They go to memory up to `ChunkLayout`'s default budget, and to disk beyond it or if a
        `directory` is given. The file has no name, so nothing is left however the process ends.
        Its only cache is the system's page cache, which shrinks when memory is needed.
        """
        source = self.wait()._source()
        if storage is None:
            small = self.size <= DEFAULT_BUDGET and directory is None
            storage = StorageLevel.MEMORY if small else StorageLevel.MEMORY_AND_DISK
        if StorageLevel(storage) is StorageLevel.MEMORY:
            return ChunkedFloatArray(InMemory(seal(read_all(source), True)), self._budget)
        return ChunkedFloatArray(sheltered(_spill, source, directory), self._budget)

    def snapshot(self) -> BaseFloatArray:
        return self._alias() if self.frozen else self.persist()

    def _source(self) -> Source:
        if self._trail is None:
            return self._root
        return self._trail.follow(self._root, take_step, remember=True)

    def _pending(self) -> Cell[Any] | None:
        return self._root.pending

    def _read(self) -> NDArray:
        source = self._source()
        values = source.resident()
        if values is None:
            values = seal(read_all(source), True)
            if source.stored and source.frozen:
                values = source.__dict__.setdefault("kept", values)
        return values

    def _resident(self) -> NDArray | None:
        return self._source().resident()

    def _owned(self) -> BaseFloatArray:
        return own(read_all(self._source()))

    def _identity(self) -> Hashable:
        return id(self._trail or self._root)

    def _view(self, step: Step, argument: Any) -> BaseFloatArray:
        view = _new(ChunkedFloatArray)
        view._root = self._root
        shape = self._shape  # only `T` has no argument
        view._shape = shape[::-1] if argument is None else step(outline(shape), argument).shape
        view._dtype = self._dtype
        view._budget = self._budget
        view._trail = trail = _new(Trail)  # Trail(), written out: the call is a fifth of the cost
        trail.link = (self._trail, step, argument)
        return view

    def _state(self) -> str:
        state = super()._state()
        if state != "ready" or self._root.kept is not None:
            return state
        return "on disk" if self._root.stored else "lazy"


def _spill(source: Source, directory: str | os.PathLike[str] | None) -> Source:
    file = OpenFile.temporary(directory)
    try:
        # Written, not mapped: a full disk is then an error, not a bus error.
        write_all(file.descriptor.fd, [Placement(source, 0)])
    except OSError as error:
        file.descriptor.close()  # the traceback would keep the disk full
        error.add_note(f"persist() was writing {file.name}.")
        raise
    filled = OpenFile(Descriptor(os.dup(file.descriptor.fd)), file.path, mmap=True)
    return FileTensor(filled, 0, source.shape, source.dtype, "a persisted array")


class _Awaited(Source):
    """An array that cannot give its values yet, or not for free."""

    def __init__(self, array: BaseFloatArray) -> None:
        super().__init__(tuple(array.shape), as_dtype(array.dtype))
        self.pending = array._pending()
        self.frozen = array.frozen
        self._array = array._alias()
        self._source: Source | None = None
        if not self.frozen:  # nothing can be kept, and each read may build the whole array
            self.piece = max(self.piece, array.size)

    def read(self, region: Region) -> Reading:
        source = self._source
        if source is None and not self.frozen:
            source = self._arrived()
        elif source is None and self.pending is not None:
            source = self._build()
        elif source is None:  # one thread builds the values, not each
            source = _builds.run(self._build, key=id(self)).result()
        return (yield source, region)

    def _build(self) -> Source:
        self._source = self._source or self._arrived()
        return self._source

    def _arrived(self) -> Source:
        array = self._array._concrete()
        return array._source() if isinstance(array, ChunkedFloatArray) else InMemory(array._read())


def known(array: BaseFloatArray) -> BaseFloatArray:
    """What the array stands for, as far as that is known without waiting."""
    cell = array._pending()
    return array._concrete() if cell is None or (cell.done and cell.failure is None) else array


def source_of(array: BaseFloatArray) -> Source:
    """Any array as a source. Never waits or reads, and takes no snapshot."""
    array = known(array)
    if isinstance(array, ChunkedFloatArray):
        return array._source()
    values = array._resident()
    return _Awaited(array) if values is None else InMemory(values, array.frozen)
