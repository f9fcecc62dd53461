"""The two things that we need of NVIDIA's driver, and that torch offers no call for."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import cache
from typing import Any

import torch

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
