"""The two things that we need of NVIDIA's driver, and that torch offers no call for.

Work on a CUDA stream of our own, from any thread.

A CUDA tensor as a source that is read piece by piece, so that saving it streams.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import cache
from itertools import cycle
from math import prod
from typing import Any, Literal
import torch
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, full_region
from float_array.sources.foreign.zero_copy import span
from float_array.sources.foreign.torch_tensors import carrier, torch_dtype
from float_array.sources.scan import MAX_THREADS
from contextlib import suppress
from typing import Any
import numpy as np
from float_array._runtime.cell import Cell
from float_array._runtime.parallel import loop_began
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.sources.base import ReadHints, Source, owned
from float_array.sources.pending import watch
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    bits_of,
    require_storage,
)
from float_array.sources.scan import read_all

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: the stream does not wait for the default one
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"The CUDA driver's {name}() failed with error {status}.")


def new_stream(device: Any) -> Any:
    """A stream that is never freed, and that nobody else is given.

    `torch.cuda.Stream()` deals out the same 32 to the whole process, and the streams of
    `torch.cuda.cudart()` wait for the default one, on which training runs.
    """
    if torch.version.hip:  # AMD's GPUs have another driver
        return torch.cuda.Stream(device)
    handle, context, stream = c_int(), c_void_p(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device.index)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)  # the one that torch uses
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))
    return torch.cuda.ExternalStream(stream.value, device)


@contextmanager
def apart_from_captures() -> Iterator[None]:
    """Let this thread wait and pin memory, which would break a graph that another is capturing."""
    if torch.version.hip:
        yield
        return
    mode = c_int(_THREAD_LOCAL)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


# Enough to fill the bus and to make the calls around a piece cheap; little enough to pin.
PIECE_BYTES = 4 << 20

_awaited: dict[Any, int] = {}  # by device, a time before which all its work is known to have ended


def our_stream(device: Any, way: Literal["up", "down"]) -> Any:
    """The next of a few. An upload queues behind its caller's work, so reads have their own."""
    return next(_streams(device, way))


@cache
def _streams(device: Any, way: str) -> Iterator[Any]:
    return cycle([new_stream(device) for _ in range(MAX_THREADS)])


@contextmanager
def working_on(stream: Any) -> Iterator[None]:
    """Make `stream` and its device current on this thread.

    The device comes first: leaving a stream's context alone selects the thread's earlier device,
    and so takes memory for a CUDA context on GPU 0. Inference mode is the one in which every
    tensor can be written to, whichever mode it was made in.
    """
    with (
        torch.cuda.device(stream.device),
        apart_from_captures(),
        torch.cuda.stream(stream),
        torch.inference_mode(),
    ):
        yield


def refuse_capture(device: Any) -> None:
    """A capture would record our copy without running it, and be broken by our wait for it."""
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"A CUDA graph is being captured on {device}, so no values can be copied to or "
                "from it. Make this call before the capture, or after it."
            )


def mark(stream: Any) -> Any:
    """An event that follows all that `stream` has been given. Waiting for it takes no core."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event


def wait_for_mark(event: Any, device: Any, *in_use: Any) -> None:
    """Tensors that are `in_use` stay alive until then."""
    with torch.cuda.device(device), apart_from_captures():
        event.synchronize()


def wait_for_device(device: Any, since: int) -> None:
    """Wait for what any of its streams had been given at the time `since`, if nobody has yet."""
    if _awaited.get(device, 0) <= since:
        now = time.monotonic_ns()
        torch.cuda.synchronize(device)
        _awaited[device] = now


def stretches(tensor: Any, most: int = 0) -> Iterator[tuple[Region, Any]]:
    """Boxes that cover a tensor, each with the stretch of memory in which it lies, as a flat view.

    To move anything else, torch takes memory on the device. A stretch has no gaps, or else at
    `most` so many elements.
    """
    boxes = [full_region(tuple(tensor.shape))]
    while boxes:
        part = tensor[box := boxes.pop()]
        length = span(part.shape, part.stride(), 1)
        if length <= max(most, part.numel()):
            yield box, part.as_strided((length,), (1,))
            continue
        _, axis = max((part.stride(i), i) for i, size in enumerate(part.shape) if size > 1)
        start, stop = box[axis].start, box[axis].stop
        for half in (slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)):
            boxes.append((*box[:axis], half, *box[axis + 1 :]))


class Pinned:
    """Host memory that a GPU reaches without the CPU. torch keeps it for reuse when it is freed."""

    def __init__(self, nbytes: int) -> None:
        self._tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._bytes = self._tensor.numpy()

    def values(self, shape: Shape, dtype: DType) -> NDArray:
        """Its start, as an ndarray that keeps it alive."""
        values: NDArray = self._bytes[: prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        return values

    def bits(self, shape: Shape, dtype: DType) -> Any:
        """The same bytes, as a tensor of the dtype's carrier."""
        start = self._tensor[: prod(shape) * dtype.itemsize]
        return start.view(torch_dtype(carrier(dtype.itemsize))).view(shape)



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
