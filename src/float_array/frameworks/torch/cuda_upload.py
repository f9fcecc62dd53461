"""Copies sources to a GPU through pinned buffers, on several threads and streams."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import torch

from float_array.base.dtypes import DType, NDArray
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.frameworks.trees import Leaf
from float_array.kernels.copy import copy_into
from float_array.sources.base import Source, read_region
from float_array.sources.foreign.cuda import (
    PINNED_BYTES,
    PinnedBuffer,
    check_not_capturing,
    flat_views,
    next_stream,
    record_event,
    using_stream,
    wait_for_event,
)
from float_array.sources.foreign.torch_tensors import bits_of
from float_array.sources.scan import ScanItem, read_region_into, scan_regions


class _Uploader:
    """A CUDA stream with two pinned buffers. A thread fills one while the GPU copies the other."""

    def __init__(self, device: Any, start: Any) -> None:
        self._stream = next_stream(device, "up")
        with using_stream(self._stream):
            self._stream.wait_event(start)
            buffers = [PinnedBuffer(PINNED_BYTES) for _ in range(2)]
            self._buffers: list[tuple[PinnedBuffer, Any]] = [(buffer, None) for buffer in buffers]

    def send(self, target: Any, dtype: DType, fill: Callable[[NDArray], object]) -> None:
        """Queue a copy to the CUDA tensor `target`, of the values that `fill` supplies.

        `fill` is called with an ndarray in pinned host memory, and must write the values into it.
        """
        (buffer, uploaded), other = self._buffers
        if uploaded is not None:
            wait_for_event(uploaded, self._stream.device)
        shape = tuple(target.shape)
        fill(buffer.values(shape, dtype))
        with using_stream(self._stream):
            _copy_to_device(buffer.bits(shape, dtype), target)
            self._buffers = [other, (buffer, record_event(self._stream))]

    def finish(self) -> None:
        with using_stream(self._stream):
            self._stream.synchronize()


def _copy_to_device(bits: Any, target: Any) -> None:
    """Copy the pinned host tensor `bits` to the CUDA tensor `target`.

    A strided target needs temporary GPU memory. If there is none, a slower copy in parts is used.
    """
    with suppress(torch.cuda.OutOfMemoryError):
        target.copy_(bits, non_blocking=True)
        return
    for region, flat in flat_views(target):
        part, staging = target[region], bits.new_empty(flat.shape)
        staging.as_strided(part.shape, part.stride()).copy_(bits[region])
        flat.copy_(staging)


def upload(pairs: Iterable[tuple[Leaf, Any]], device: Any) -> None:
    """Copy the source of each `(leaf, tensor)` pair into its tensor on the GPU `device`.

    The tensors must be detached from autograd. Blocks until all of them are written.
    """
    check_not_capturing(device)
    # Work queued on the caller's stream may still be using the memory of these tensors.
    start = record_event(torch.cuda.current_stream(device))
    idle: list[_Uploader] = []

    def send(target: Any, source: Source, region: Region) -> None:
        try:
            uploader = idle.pop()
        except IndexError:
            uploader = _Uploader(device, start)
        try:
            _send_region(uploader, source, region, target)
        finally:
            idle.append(uploader)

    try:
        scan_regions((ScanItem(x.name, [x.source], bits_of(tensor)) for x, tensor in pairs), send)
    finally:  # after an error too, since the tensors are about to be freed
        for uploader in idle:
            uploader.finish()


def _send_region(uploader: _Uploader, source: Source, region: Region, target: Any) -> None:
    max_size = PINNED_BYTES // source.dtype.itemsize
    if prod(region_shape(region)) <= max_size:
        uploader.send(target[region], source.dtype, partial(read_region_into, source, region))
        return
    values = read_region(source, region)  # in one read, since small reads of this source are slow
    for part in split_by_size(region, max_size):
        fill = partial(copy_into, values=values[relative_to(part, region)])
        uploader.send(target[part], source.dtype, fill)
