"""The two GPUs that tests run on: a real one, and a model of CUDA's ordering on the CPU.

In the model, a stream does nothing until somebody waits for it. That is the latest order that CUDA
allows, so a missing wait always shows as wrong values. It shows nothing of the driver or of speed.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager, nullcontext

import torch

DEVICE = torch.device("cuda", 0)


class RealGpu:
    def put(self, tensor):
        return tensor.cuda()

    @contextmanager
    def busy(self):
        """Keep the current stream from finishing anything for a while."""
        torch.cuda._sleep(2_000_000_000)
        yield

    @contextmanager
    def full(self):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


class _Stream:
    device = DEVICE

    def __init__(self):
        self._work, self._lock = deque(), threading.RLock()
        self.given = self._finished = 0

    def give(self, work):
        self._work.append(work)
        self.given += 1

    def run_to(self, count):
        while self._finished < count:
            with self._lock:
                if self._finished < count:
                    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode():
                        self._work.popleft()()
                    self._finished += 1

    def synchronize(self):
        self.run_to(self.given)

    def wait_event(self, event):
        self.give(event.synchronize)


class _Event:
    def __init__(self, blocking=False):
        pass

    def record(self, stream):
        self._stream, self._count = stream, stream.given

    def synchronize(self):
        self._stream.run_to(self._count)


class _Tensor(torch.Tensor):
    is_cpu, is_cuda, device = False, True, DEVICE

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs, stream = kwargs or {}, torch.cuda.current_stream()
        if func is torch.Tensor.numpy:
            raise TypeError("A CUDA tensor is no ndarray.")
        if func is torch.Tensor.cpu:
            stream.synchronize()
            return args[0].as_subclass(torch.Tensor).clone()
        if func in (torch.Tensor.copy_, torch.Tensor.add_):
            stream.give(lambda: func(*args))
            crosses = func is torch.Tensor.copy_ and args[0].is_cpu != args[1].is_cpu
            if crosses and not kwargs.get("non_blocking"):
                stream.synchronize()
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)


class ModelGpu:
    """Stands in for `torch.cuda`, and for `torch.empty` on the device or in pinned memory."""

    def __init__(self, monkeypatch):
        self._local, self._streams = threading.local(), []
        self._default, self._empty, self._full = self._new_stream(), torch.empty, False
        self._pinned, self.most_pinned = {}, 0
        monkeypatch.setattr(torch, "empty", self._allocate)
        for name, value in {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device": nullcontext,
            "Event": _Event,
            "Stream": self._new_stream,
            "stream": self._select,
            "current_stream": self._current,
            "synchronize": lambda _=None: [stream.synchronize() for stream in self._streams[:]],
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr("float_array.sources.foreign.gpu._streams.on", self._new_stream)

    def put(self, tensor):
        return tensor.clone().as_subclass(_Tensor)

    @contextmanager
    def busy(self):
        gate = threading.Event()
        self._current().give(gate.wait)
        try:
            yield
        finally:
            gate.set()

    @contextmanager
    def full(self):
        self._full = True
        yield
        self._full = False

    def _new_stream(self, device=None):
        self._streams.append(stream := _Stream())
        return stream

    def _current(self, device=None):
        return getattr(self._local, "stream", self._default)

    @contextmanager
    def _select(self, stream):
        before, self._local.stream = self._current(), stream
        try:
            yield
        finally:
            self._local.stream = before

    def _allocate(self, *shape, device=None, pin_memory=False, **options):
        tensor = self._empty(*shape, **options)
        if pin_memory:
            storage = tensor.untyped_storage()
            self._pinned[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._pinned.pop, id(storage))
            self.most_pinned = max(self.most_pinned, sum(list(self._pinned.values())))
        if device != DEVICE:
            return tensor
        if self._full:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        tensor.untyped_storage().fill_(0xAB)
        return tensor.as_subclass(_Tensor)
