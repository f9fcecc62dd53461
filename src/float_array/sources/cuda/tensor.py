"""A CUDA tensor as a source that is read piece by piece, so that saving it streams."""

import time
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import torch

from float_array._runtime.cell import Cell
from float_array._runtime.parallel import loop_began
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.sources.base import ReadHints, Source, owned
from float_array.sources.cuda.streams import (
    PIECE_BYTES,
    Pinned,
    mark,
    our_stream,
    refuse_capture,
    stretches,
    wait_for_device,
    wait_for_mark,
    working_on,
)
from float_array.sources.foreign.device_waits import watch
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    bits_of,
    require_storage,
)
from float_array.sources.scan import read_all


class GpuTensor(TensorSource):
    """Borrows a CUDA tensor. Each read copies the values that it asks for to the host."""

    def __init__(self, tensor: Any, taken: Cell[None] | None = None) -> None:
        """`taken` makes it a snapshot, and ends when the tensor holds its values."""
        super().__init__(tensor)
        self.pending, self.frozen = taken, taken is not None
        self.hints = ReadHints(PIECE_BYTES // self.dtype.itemsize, device=str(tensor.device))
        self._borrowed = time.monotonic_ns()

    def like(self, tensor: Any) -> Source:
        view = GpuTensor(tensor, self.pending)
        view._borrowed = self._borrowed
        return view

    def lend(self) -> Any:
        tensor = super().lend()
        # Once it is freed, torch would reuse its memory without waiting for this stream.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    def wait_for_writers(self, since: int) -> None:
        """Any stream may write a borrowed tensor, and a pool thread cannot know the caller's."""
        refuse_capture(self.tensor.device)
        if not self.frozen:
            require_storage(self.tensor)
            wait_for_device(self.tensor.device, max(since, self._borrowed))

    def read(self, region: Region) -> NDArray:
        self.wait_for_writers(loop_began())  # so once for all the pieces of a call
        if prod(region_shape(region)) <= self.hints.block_size:  # which is all that is pinned
            return self._download(region)
        out = np.empty(region_shape(region), self.dtype)
        for box in split_by_size(region, self.hints.block_size):
            out[relative_to(box, region)] = self._download(box)
        return out

    def _download(self, box: Region) -> NDArray:
        """It blocks, so nothing is in flight when the tensor is freed or written again."""
        shape, dtype = region_shape(box), self.dtype
        with working_on(our_stream(self.tensor.device, "down")):
            pinned = Pinned(prod(shape) * dtype.itemsize)
            self._move(bits_of(self.tensor)[box], pinned.bits(shape, dtype))
        return pinned.values(shape, dtype)

    def _move(self, bits: Any, out: Any) -> None:
        with suppress(torch.cuda.OutOfMemoryError):
            out.copy_(bits)
            return
        _move_by_stretches(bits, out)

    def copy(self, on_host: bool) -> Source:
        """A pending copy on the device, of the values as of the caller's current stream.

        Never waits, unless the device has no room: then it copies to the host before it returns.
        """
        tensor, device = self.tensor, self.tensor.device
        refuse_capture(device)
        require_storage(tensor)
        if not on_host:
            # Not in a handler, whose traceback may hold memory on the device.
            with suppress(torch.cuda.OutOfMemoryError):
                copy = torch.empty(self.shape, dtype=tensor.dtype, device=device)
                bits_of(copy).copy_(bits_of(self.lend()))
                event = mark(torch.cuda.current_stream(device))
                return GpuTensor(copy, watch(wait_for_mark, event, device, tensor))
        # In the order in which it lies, or each piece of a transpose would move all of it.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        return owned(read_all(_Sparing(tensor.permute(order))).transpose(np.argsort(order)))


class _Sparing(GpuTensor):
    """One whose reads take no memory on the device, even where there is some."""

    def _move(self, bits: Any, out: Any) -> None:
        _move_by_stretches(bits, out)


def _move_by_stretches(bits: Any, out: Any) -> None:
    if bits.is_contiguous():
        out.copy_(bits)
        return
    for box, stretch in stretches(bits, PIECE_BYTES // bits.element_size()):
        part = bits[box]
        out[box] = stretch.cpu().as_strided(part.shape, part.stride())
