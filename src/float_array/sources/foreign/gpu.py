"""A CUDA tensor as a source that is read piece by piece, so that saving it streams."""

import threading
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import torch

from float_array._runtime.cell import Cell
from float_array.kernels.dtypes import NDArray
from float_array.kernels.regions import Region, extent, split, within
from float_array.sources.foreign.streams import PIECE_BYTES, Pinned, mark, wait_for_mark, working_on
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    bits_of,
    require_storage,
)
from float_array.sources.foreign.watching import watch
from float_array.sources.source import Source, owned
from float_array.sources.streaming import read_all


class _Streams(threading.local):
    """This thread's stream on each device, on which a read does not queue behind training."""

    def __init__(self) -> None:
        self._by_device: dict[Any, Any] = {}

    def on(self, device: Any) -> Any:
        if device not in self._by_device:
            self._by_device[device] = torch.cuda.Stream(device)
        return self._by_device[device]


_streams = _Streams()


class GpuTensor(TensorSource):
    """Borrows a CUDA tensor. Each read copies the values that it asks for to the host."""

    def __init__(self, tensor: Any, taken: Cell[None] | None = None) -> None:
        """`taken` makes it a snapshot, and ends when the tensor holds its values."""
        super().__init__(tensor)
        self.pending, self.frozen = taken, taken is not None
        self.piece = PIECE_BYTES // self.dtype.itemsize

    def like(self, tensor: Any) -> Source:
        return GpuTensor(tensor, self.pending)

    def lend(self) -> Any:
        if self.frozen:  # torch would reuse a freed snapshot without waiting for another stream
            self.tensor.record_stream(torch.cuda.current_stream(self.tensor.device))
        return super().lend()

    def read(self, region: Region) -> NDArray:
        tensor, shape, dtype = self.tensor, extent(region), self.dtype
        if prod(shape) > self.piece:  # which is all that is pinned
            out = np.empty(shape, dtype)
            for box in split(region, self.piece):
                out[within(box, region)] = self.read(box)
            return out
        with working_on(_streams.on(tensor.device)):
            if not self.frozen:
                require_storage(tensor)
                # This may be a pool thread, which cannot know the stream that writes the tensor.
                torch.cuda.synchronize(tensor.device)
            pinned = Pinned(prod(shape) * dtype.itemsize)
            # It blocks, so nothing is in flight when the tensor is freed or written again.
            pinned.bits(shape, dtype).copy_(bits_of(tensor)[region])
        return pinned.values(shape, dtype)

    def copy(self, on_host: bool) -> Source:
        """A pending copy on the device, of the values as of the caller's current stream.

        Never waits, unless the device has no room: then it copies to the host before it returns.
        """
        tensor, device = self.tensor, self.tensor.device
        require_storage(tensor)
        if not on_host:
            # Not in a handler, whose traceback may hold memory on the device.
            with suppress(torch.cuda.OutOfMemoryError):
                copy = torch.empty(self.shape, dtype=tensor.dtype, device=device)
                bits_of(copy).copy_(bits_of(tensor))
                event = mark(torch.cuda.current_stream(device))
                return GpuTensor(copy, watch(wait_for_mark, event, device))
        return owned(read_all(self))

    def state(self) -> str:
        return f"on {self.tensor.device}"
