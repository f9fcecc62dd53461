"""A CUDA tensor as an array that is read piece by piece, so that saving it streams."""

import threading
from functools import cached_property, partial
from math import prod
from typing import Any

import torch

from float_array._runtime.cell import Cell
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.torch_tensors import TensorArray, bits_of, numpy_dtype, require_storage
from float_array.arrays.watching import watch
from float_array.chunks.array import ChunkedFloatArray
from float_array.chunks.builders import from_chunks
from float_array.chunks.layout import Region, extent
from float_array.chunks.source import Source, box_of
from float_array.chunks.streaming import read_all
from float_array.frameworks.pieces import PIECE_BYTES
from float_array.frameworks.streams import Pinned, mark, wait_for_mark, working_on
from float_array.kernels.dtypes import NDArray


class _Streams(threading.local):
    """This thread's stream on each device, on which a read does not queue behind training."""

    def __init__(self) -> None:
        self._by_device: dict[Any, Any] = {}

    def on(self, device: Any) -> Any:
        if device not in self._by_device:
            self._by_device[device] = torch.cuda.Stream(device)
        return self._by_device[device]


_streams = _Streams()


class _Download:
    """Gives a box of a CUDA tensor in pinned memory."""

    def __init__(self, tensor: Any, taken: Cell[None] | None) -> None:
        self._tensor, self._taken = tensor, taken

    def __call__(self, region: Region) -> NDArray:
        tensor, shape, dtype = self._tensor, extent(region), numpy_dtype(self._tensor.dtype)
        with working_on(_streams.on(tensor.device)):
            if self._taken is None:
                require_storage(tensor)
                # This may be a pool thread, which cannot know the stream that writes the tensor.
                torch.cuda.synchronize(tensor.device)
            pinned = Pinned(prod(shape) * dtype.itemsize)
            # It blocks, so nothing is in flight when the tensor is freed or written again.
            pinned.bits(shape, dtype).copy_(bits_of(tensor)[region])
        return pinned.values(shape, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """The values travel, since a worker may have no GPU."""
        return partial, (box_of, read_all(GpuTensor(self._tensor, self._taken)._source()))


class GpuTensor(TensorArray, ChunkedFloatArray):
    """Borrows a CUDA tensor. Each read copies the values that it asks for to the host."""

    def __init__(self, tensor: Any, taken: Cell[None] | None = None) -> None:
        """`taken` makes it a snapshot, and ends when the tensor holds its values."""
        TensorArray.__init__(self, tensor)
        self._taken = taken
        self._budget = PIECE_BYTES // self._dtype.itemsize

    @property
    def frozen(self) -> bool:
        return self._taken is not None

    @cached_property
    def _root(self) -> Source:  # type: ignore[override]
        """Made on first use, and so not while training waits for `save_async`."""
        download = _Download(self.tensor, self._taken)
        source = from_chunks(download, self._shape, self._dtype, self._budget)._source()
        source.frozen, source.pending = self.frozen, self._taken
        return source

    def _pending(self) -> Cell[None] | None:
        return self._taken

    def snapshot(self) -> BaseFloatArray:
        """A pending copy on the device, of the values as of the caller's current stream.

        Never waits, unless the device has no room: then it copies to the host before it returns.
        """
        if self.frozen:
            return self._alias()
        tensor, device = self.tensor, self.tensor.device
        require_storage(tensor)
        try:
            copy = torch.empty(self._shape, dtype=tensor.dtype, device=device)
            bits_of(copy).copy_(bits_of(tensor))
        except torch.cuda.OutOfMemoryError:
            pass  # and leave the handler, whose traceback may hold memory on the device
        else:
            event = mark(torch.cuda.current_stream(device))
            return GpuTensor(copy, watch(wait_for_mark, event, device))
        return self._owned()

    def _host_snapshot(self) -> BaseFloatArray:
        return self._alias() if self.frozen else self._owned()

    def _like(self, tensor: Any) -> BaseFloatArray:
        return GpuTensor(tensor, self._taken)

    def _state(self) -> str:
        state = super()._state()
        return f"on {self.tensor.device}" if state == "lazy" else state

    def lend(self) -> Any:
        """The ready tensor, for use on the caller's current stream."""
        require_storage(self.tensor)
        if self.frozen:  # torch would reuse a freed snapshot without waiting for another stream
            self.tensor.record_stream(torch.cuda.current_stream(self.tensor.device))
        return self.tensor.detach()
