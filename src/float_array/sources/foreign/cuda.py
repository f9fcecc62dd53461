"""CUDA tensors as sources, and the streams and pinned memory that copy them to and from the host.

A tensor is read block by block, so saving it never needs a whole copy on the host. Copies run on
the library's own streams, from any thread. The CUDA driver is called directly for two things that
torch does not offer: creating a non-blocking stream, and setting a thread's graph capture mode.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_void_p
from functools import cache
from itertools import cycle
from math import prod
from typing import Any, Literal

import numpy as np
import torch

from float_array._runtime.cell import Cell
from float_array._runtime.parallel import loop_start_time
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, full_region, region_shape, relative_to, split_by_size
from float_array.sources.base import ReadHints, Source, owned
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    bits_dtype,
    bits_of,
    require_storage,
    torch_dtype,
)
from float_array.sources.foreign.zero_copy import memory_extent
from float_array.sources.pending import run_device_wait
from float_array.sources.scan import MAX_THREADS, read_all
from float_array.system import CUDA_DRIVER

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: the stream does not wait for the default one
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@cache
def _library() -> Any:
    return ctypes.CDLL(CUDA_DRIVER)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"The CUDA driver's {name}() failed with error {status}.")


def new_stream(device: Any) -> Any:
    """Create a non-blocking CUDA stream that is never freed and never given to other code.

    `torch.cuda.Stream()` shares a pool of 32 streams with the whole process. Streams from
    `torch.cuda.cudart()` wait for the default stream, on which training runs.
    """
    if torch.version.hip:  # AMD's GPUs have another driver
        return torch.cuda.Stream(device)
    handle, context, stream = c_int(), c_void_p(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device.index)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)  # the context that torch uses
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))
    return torch.cuda.ExternalStream(stream.value, device)


@contextmanager
def _thread_local_capture_mode() -> Iterator[None]:
    """Let this thread synchronize and pin memory without breaking another's CUDA graph capture."""
    if torch.version.hip:
        yield
        return
    mode = c_int(_THREAD_LOCAL)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


# The size of one copy between host and device. It is large enough to saturate the bus and to hide
# the cost of the calls, and small enough to pin.
PINNED_BYTES = 4 << 20

_synchronized_at: dict[Any, int] = {}  # for each device, a time before which all its work is done


def next_stream(device: Any, direction: Literal["up", "down"]) -> Any:
    """Return one of the library's CUDA streams for copies to ("up") or from ("down") `device`.

    The streams are used in rotation. Each direction has separate streams, because a copy to the
    device waits behind the work that the caller has queued.
    """
    return next(_streams(device, direction))


@cache
def _streams(device: Any, direction: str) -> Iterator[Any]:
    return cycle([new_stream(device) for _ in range(MAX_THREADS)])


@contextmanager
def using_stream(stream: Any) -> Iterator[None]:
    """Make `stream` and its device current on this thread, in inference mode.

    The device is selected first. Otherwise, leaving the stream's context would select the thread's
    previous device, and so allocate a CUDA context on GPU 0. Inference mode is used because it
    allows writing to every tensor, whichever mode the tensor was created in.
    """
    with (
        torch.cuda.device(stream.device),
        _thread_local_capture_mode(),
        torch.cuda.stream(stream),
        torch.inference_mode(),
    ):
        yield


def check_not_capturing(device: Any) -> None:
    """Raise RuntimeError if the current stream of `device` is capturing a CUDA graph.

    The capture would record a copy without running it, and waiting for the copy would break it.
    """
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"A CUDA graph is being captured on {device}, so no values can be copied to or "
                "from it. Make this call before the capture, or after it."
            )


def record_event(stream: Any) -> Any:
    """Record an event after the work queued on `stream`. Waiting for the event does not spin."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event


def wait_for_event(event: Any, device: Any, *in_use: Any) -> None:
    """Block until a CUDA event has completed, keeping the tensors `in_use` alive until then."""
    with torch.cuda.device(device), _thread_local_capture_mode():
        event.synchronize()


def wait_for_device(device: Any, since: int) -> None:
    """Block until the work queued on `device` before the `perf_counter_ns` time `since` is done.

    Returns at once if an earlier call has already waited for that work.
    """
    if _synchronized_at.get(device, 0) <= since:
        now = time.perf_counter_ns()
        torch.cuda.synchronize(device)
        _synchronized_at[device] = now


def flat_views(tensor: Any, max_size: int = 0) -> Iterator[tuple[Region, Any]]:
    """Split a strided torch tensor into regions, and yield each with a 1-d view of its memory.

    Copying a 1-d view to or from the host takes no extra GPU memory, but copying a strided tensor
    does. A view includes gaps between elements only if it has at most `max_size` elements.
    """
    regions = [full_region(tuple(tensor.shape))]
    while regions:
        part = tensor[region := regions.pop()]
        length = memory_extent(part.shape, part.stride(), 1)
        if length <= max(max_size, part.numel()):
            yield region, part.as_strided((length,), (1,))
            continue
        _, axis = max((part.stride(i), i) for i, size in enumerate(part.shape) if size > 1)
        start, stop = region[axis].start, region[axis].stop
        for half in (slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)):
            regions.append((*region[:axis], half, *region[axis + 1 :]))


class PinnedBuffer:
    """Pinned host memory, which a GPU can copy to and from directly. torch reuses it once freed."""

    def __init__(self, nbytes: int) -> None:
        self._tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._bytes = self._tensor.numpy()

    def values(self, shape: Shape, dtype: DType) -> NDArray:
        """Return the start of the buffer as an ndarray, which keeps the buffer alive."""
        values: NDArray = self._bytes[: prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        return values

    def bits(self, shape: Shape, dtype: DType) -> Any:
        """Return the start of the buffer as a torch tensor of `shape`, for bit-exact copies.

        The tensor's dtype has the same size as `dtype`, but is usually an integer type.
        """
        start = self._tensor[: prod(shape) * dtype.itemsize]
        return start.view(torch_dtype(bits_dtype(dtype.itemsize))).view(shape)


class GpuTensor(TensorSource):
    """A CUDA tensor. Each read copies the requested region to the host."""

    def __init__(self, tensor: Any, copied: Cell[None] | None = None) -> None:
        """Wrap a CUDA tensor without copying it.

        Pass `copied` if `tensor` is a private copy that the GPU may still be filling. The source is
        then frozen, and is pending until that cell resolves. Otherwise the tensor is borrowed.
        """
        super().__init__(tensor)
        self.pending, self.frozen = copied, copied is not None
        self.hints = ReadHints(PINNED_BYTES // self.dtype.itemsize, device=str(tensor.device))
        self._borrowed_at = time.perf_counter_ns()

    def with_tensor(self, tensor: Any) -> Source:
        view = GpuTensor(tensor, self.pending)
        view._borrowed_at = self._borrowed_at
        return view

    def alias(self) -> Any:
        tensor = super().alias()
        # Otherwise torch could reuse the freed tensor's memory without waiting for this stream.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    def wait_for_writers(self, since: int) -> None:
        """Block until the GPU has finished the queued work that may write to this tensor.

        That is all work on the device from before the `perf_counter_ns` time `since`, or before
        the tensor was borrowed, because any stream may write to the tensor. A frozen tensor needs
        no wait.
        """
        check_not_capturing(self.tensor.device)
        if not self.frozen:
            require_storage(self.tensor)
            wait_for_device(self.tensor.device, max(since, self._borrowed_at))

    def read(self, region: Region) -> NDArray:
        self.wait_for_writers(loop_start_time())  # waits once for all the blocks of a loop
        if prod(region_shape(region)) <= self.hints.block_size:  # the most that is pinned at once
            return self._download(region)
        out = np.empty(region_shape(region), self.dtype)
        for block in split_by_size(region, self.hints.block_size):
            out[relative_to(block, region)] = self._download(block)
        return out

    def _download(self, block: Region) -> NDArray:
        """Copy a block to the host and wait, so the tensor can be freed or written afterwards."""
        shape, dtype = region_shape(block), self.dtype
        with using_stream(next_stream(self.tensor.device, "down")):
            pinned = PinnedBuffer(prod(shape) * dtype.itemsize)
            self._copy_to_host(bits_of(self.tensor)[block], pinned.bits(shape, dtype))
        return pinned.values(shape, dtype)

    def _copy_to_host(self, bits: Any, out: Any) -> None:
        with suppress(torch.cuda.OutOfMemoryError):
            out.copy_(bits)
            return
        _copy_without_device_memory(bits, out)

    def copy(self, on_host: bool) -> Source:
        """Return a pending copy on the device, queued on the caller's current stream.

        This does not block. But with `on_host`, or if the device is out of memory, it copies to the
        host and blocks until that is done.
        """
        tensor, device = self.tensor, self.tensor.device
        check_not_capturing(device)
        require_storage(tensor)
        if not on_host:
            # The fallback is outside an `except` block, whose traceback may hold device memory.
            with suppress(torch.cuda.OutOfMemoryError):
                copy = torch.empty(self.shape, dtype=tensor.dtype, device=device)
                bits_of(copy).copy_(bits_of(self.alias()))
                event = record_event(torch.cuda.current_stream(device))
                return GpuTensor(copy, run_device_wait(wait_for_event, event, device, tensor))
        # Read in storage order, or each block of a transposed tensor would copy the whole tensor.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        values = read_all(_HostStagedTensor(tensor.permute(order)))
        return owned(values.transpose(np.argsort(order)))


class _HostStagedTensor(GpuTensor):
    """A CUDA tensor whose reads never allocate device memory, even if some is free."""

    def _copy_to_host(self, bits: Any, out: Any) -> None:
        _copy_without_device_memory(bits, out)


def _copy_without_device_memory(bits: Any, out: Any) -> None:
    if bits.is_contiguous():
        out.copy_(bits)
        return
    for region, flat in flat_views(bits, PINNED_BYTES // bits.element_size()):
        part = bits[region]
        out[region] = flat.cpu().as_strided(part.shape, part.stride())
