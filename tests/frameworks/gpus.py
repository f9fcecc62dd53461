"""The two GPUs that tests run on: a real one, and a simulation of CUDA's ordering on the CPU.

In the simulation, a stream does nothing until a thread waits for it. That is the latest order that
CUDA allows, so a missing wait always shows as wrong values. It also follows torch in sharing a pool
of 32 streams and in taking device memory to move what is not contiguous, and CUDA's documentation
in what breaks a capture. It shows nothing of a real driver, or of speed.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import cycle

import torch

from float_array.sources.foreign import cuda

DEVICE = torch.device("cuda", 0)


class RealGpu:
    def put(self, tensor):
        return tensor.cuda()

    def delay(self):
        """Make what the current stream is given next run late."""
        torch.cuda._sleep(2_000_000_000)

    @contextmanager
    def busy(self):
        """Keep the current stream from finishing anything for a while."""
        self.delay()
        yield

    @contextmanager
    def full(self):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def allocations(self):
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    def capturing(self):
        return torch.cuda.graph(torch.cuda.CUDAGraph())

    def reuse(self, tensor):
        """Free a tensor of the current stream, and write to whatever takes its place."""
        tensor.untyped_storage().resize_(0)
        torch.full_like(tensor, -1)
        torch.cuda.current_stream().synchronize()


class _Stream:
    device = DEVICE

    def __init__(self, gpu):
        self._gpu, self.cuda_stream = gpu, id(self)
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
        self._gpu.unsafe_call()
        self.run_to(self.given)

    def wait_event(self, event):
        self.give(event.reach)


class _Event:
    def __init__(self, blocking=False):
        pass

    def record(self, stream):
        self._stream, self._count = stream, stream.given

    def reach(self):
        self._stream.run_to(self._count)

    def synchronize(self):
        self._stream._gpu.unsafe_call()
        self.reach()


class _Driver:
    """A fake libcuda. A status of 0 is success."""

    def __init__(self, gpu):
        self._gpu = gpu
        for name in ("Init", "DeviceGet", "DevicePrimaryCtxRetain"):
            setattr(self, f"cu{name}", lambda *_: 0)
        self.cuCtxPushCurrent_v2 = lambda _: setattr(gpu.local, "context", True)
        self.cuCtxPopCurrent_v2 = lambda _: delattr(gpu.local, "context")
        self.cuStreamCreate = self._create
        self.cuThreadExchangeStreamCaptureMode = self._exchange

    def _create(self, stream, flags):
        assert self._gpu.local.context and flags == 1, "it would wait for the default stream"
        stream._obj.value = self._gpu.new_stream().cuda_stream

    def _exchange(self, mode):
        local = self._gpu.local
        local.mode, mode._obj.value = mode._obj.value, getattr(local, "mode", 0)


class _Tensor(torch.Tensor):
    is_cpu, is_cuda, device = False, True, DEVICE

    def record_stream(self, stream):
        stream._gpu.recorded.add(self.untyped_storage().data_ptr())

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs, stream = kwargs or {}, torch.cuda.current_stream()
        if func is torch.Tensor.numpy:
            raise TypeError("A CUDA tensor is no ndarray.")
        if func is torch.Tensor.cpu:
            stream.synchronize()
            return args[0].as_subclass(torch.Tensor).clone()
        if func in (torch.Tensor.copy_, torch.Tensor.add_):
            crosses = func is torch.Tensor.copy_ and args[0].is_cpu != args[1].is_cpu
            if crosses and not all(x.is_contiguous() for x in args if x.is_cuda):
                stream._gpu.take_memory()
            stream.give(lambda: func(*args))
            if crosses and not kwargs.get("non_blocking"):
                stream.synchronize()
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)


class ModelGpu:
    """A fake of `torch.cuda`, and of `torch.empty` on the device or in pinned memory."""

    def __init__(self, monkeypatch):
        self.local, self._streams, self.recorded = threading.local(), {}, set()
        self._default, self._empty, self._full = self.new_stream(), torch.empty, False
        self._pinned, self.most_pinned, self._allocations = {}, 0, 0
        self._capturer, self._broken = None, False
        pool = cycle([self.new_stream() for _ in range(32)])
        monkeypatch.setattr(torch, "empty", self._allocate)
        for name, value in {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device": nullcontext,
            "Event": _Event,
            "Stream": lambda _=None: next(pool),
            "ExternalStream": lambda pointer, _: self._streams[pointer],
            "stream": self._select,
            "current_stream": self._current,
            "synchronize": self._synchronize,
            "is_current_stream_capturing": lambda: self._capturer == threading.get_ident(),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(cuda, "_library", partial(_Driver, self))
        monkeypatch.setattr(cuda, "_streams", cache(cuda._streams.__wrapped__))

    def put(self, tensor):
        return tensor.clone().as_subclass(_Tensor)

    def delay(self):
        pass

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

    def allocations(self):
        return self._allocations

    @contextmanager
    def capturing(self):
        self._synchronize()
        self._capturer = threading.get_ident()
        try:
            yield
        finally:
            self._capturer = None
        assert not self._broken, "the capture was invalidated"

    def reuse(self, tensor):
        if tensor.untyped_storage().data_ptr() not in self.recorded:
            tensor.untyped_storage().fill_(0xAB)

    def unsafe_call(self):
        if self._capturer is not None:
            ignores_others = getattr(self.local, "mode", 0) == 1
            self._broken |= self._capturer == threading.get_ident() or not ignores_others

    def take_memory(self):
        if self._full:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        self._allocations += 1

    def new_stream(self):
        stream = _Stream(self)
        return self._streams.setdefault(stream.cuda_stream, stream)

    def _synchronize(self, device=None):
        self._broken |= self._capturer is not None
        for stream in list(self._streams.values()):
            stream.synchronize()

    def _current(self, device=None):
        return getattr(self.local, "stream", self._default)

    @contextmanager
    def _select(self, stream):
        before, self.local.stream = self._current(), stream
        try:
            yield
        finally:
            self.local.stream = before

    def _allocate(self, *shape, device=None, pin_memory=False, **options):
        tensor = self._empty(*shape, **options)
        if pin_memory:
            self.unsafe_call()
            storage = tensor.untyped_storage()
            self._pinned[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._pinned.pop, id(storage))
            self.most_pinned = max(self.most_pinned, sum(list(self._pinned.values())))
        if device != DEVICE:
            return tensor
        self.take_memory()
        tensor.untyped_storage().fill_(0xAB)
        return tensor.as_subclass(_Tensor)
