"""Work on a CUDA stream of our own, from any thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch

from float_array.kernels.dtypes import DType, NDArray, Shape
from float_array.sources.foreign.torch_tensors import carrier, torch_dtype

# Enough to fill the bus and to make the calls around a piece cheap; little enough to pin.
PIECE_BYTES = 4 << 20


@contextmanager
def working_on(stream: Any) -> Iterator[None]:
    """Make `stream` and its device current on this thread.

    The device comes first: leaving a stream's context alone selects the thread's earlier device,
    and so takes memory for a CUDA context on GPU 0. Inference mode is the one in which every
    tensor can be written to, whichever mode it was made in.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream), torch.inference_mode():
        yield


def mark(stream: Any) -> Any:
    """An event that follows all that `stream` has been given. Waiting for it takes no core."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event


def wait_for_mark(event: Any, device: Any) -> None:
    with torch.cuda.device(device):
        event.synchronize()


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
