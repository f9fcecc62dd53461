"""From the host to a GPU, through pinned buffers on several threads and streams."""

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
    PIECE_BYTES,
    Pinned,
    mark,
    our_stream,
    refuse_capture,
    stretches,
    wait_for_mark,
    working_on,
)
from float_array.sources.foreign.torch_tensors import bits_of
from float_array.sources.scan import ScanItem, read_region_into, scan_regions


class _Lane:
    """A stream and two buffers, of which a thread fills one while the GPU takes the other."""

    def __init__(self, device: Any, start: Any) -> None:
        self._stream = our_stream(device, "up")
        with working_on(self._stream):
            self._stream.wait_event(start)
            self._buffers: list[tuple[Pinned, Any]] = [(Pinned(PIECE_BYTES), None) for _ in "ab"]

    def send(self, target: Any, dtype: DType, fill: Callable[[NDArray], object]) -> None:
        """Have `fill` write the values of `target`, and start them on their way."""
        (buffer, taken), other = self._buffers
        if taken is not None:
            wait_for_mark(taken, self._stream.device)
        shape = tuple(target.shape)
        fill(buffer.values(shape, dtype))
        with working_on(self._stream):
            _move(buffer.bits(shape, dtype), target)
            self._buffers = [other, (buffer, mark(self._stream))]

    def finish(self) -> None:
        with working_on(self._stream):
            self._stream.synchronize()


def _move(bits: Any, target: Any) -> None:
    with suppress(torch.cuda.OutOfMemoryError):
        target.copy_(bits, non_blocking=True)
        return
    for box, stretch in stretches(target):
        part, laid_out = target[box], bits.new_empty(stretch.shape)
        laid_out.as_strided(part.shape, part.stride()).copy_(bits[box])
        stretch.copy_(laid_out)


def upload(pairs: Iterable[tuple[Leaf, Any]], device: Any) -> None:
    """Fill detached tensors on `device`, each from its source. Waits for the last byte."""
    refuse_capture(device)
    # The caller's stream may still be using the tensors, or what had their memory before them.
    start = mark(torch.cuda.current_stream(device))
    idle: list[_Lane] = []

    def send(target: Any, source: Source, box: Region) -> None:
        try:
            lane = idle.pop()
        except IndexError:
            lane = _Lane(device, start)
        try:
            _send(lane, source, box, target)
        finally:
            idle.append(lane)

    try:
        scan_regions((ScanItem(x.name, [x.source], bits_of(tensor)) for x, tensor in pairs), send)
    finally:  # after an error too, since the tensors are about to be freed
        for lane in idle:
            lane.finish()


def _send(lane: _Lane, source: Source, box: Region, target: Any) -> None:
    budget = PIECE_BYTES // source.dtype.itemsize
    if prod(region_shape(box)) <= budget:
        lane.send(target[box], source.dtype, partial(read_region_into, source, box))
        return
    values = read_region(source, box)  # smaller reads of this source are slow, as for a transpose
    for part in split_by_size(box, budget):
        fill = partial(copy_into, values=values[relative_to(part, box)])
        lane.send(target[part], source.dtype, fill)
