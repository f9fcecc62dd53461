"""The Python half of the C protocol for pending tensors, which include/float_array/abi.h defines.

`export` makes a tensor of a source, and `import_capsule` makes a source of a tensor. The C half is
kernels/native/bridge.c.
"""

import ctypes
import math
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.cell import Callback, Cell
from float_array._runtime.jobs import Job
from float_array._runtime.pool import pool, wait_for_unfinished
from float_array._runtime.process_hooks import last_at_exit
from float_array.base.dtypes import DTYPES, DType, NDArray, as_dtype
from float_array.base.spec import MAX_RANK, as_shape
from float_array.errors import DTypeError, PendingError, ShapeError
from float_array.kernels.memory import Memory, copy_of
from float_array.kernels.native.bridge import load_bridge, set_objects
from float_array.kernels.native.c_api import capsule_pointer
from float_array.sources.base import Source, owned
from float_array.sources.materialize import snapshot, values_of
from float_array.sources.pending import Pending

METHOD = "__float_array__"
VERSION = 1

_CAPSULE_NAME = b"float_array.tensor"
_PENDING, _READY, _FAILED, _CANCELLED, _DROPPED = range(5)
_ERRORS = {_FAILED: RuntimeError, _CANCELLED: CancelledError, _DROPPED: PendingError}
_CPU = 1
_SIGNAL_SECONDS = 0.05  # a wait in C returns this often, so that Python can run signal handlers

# A code is a DLPack type code plus 256 times the width in bits.
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_NAMES = {
    code + 256 * row.bits: name
    for name, row in DTYPES.items()
    if (code := row.dlpack or _TYPE_CODES.get(name.rstrip("0123456789"))) is not None
}
# The dtypes that have been used so far, which the fast paths of bridge.c look up.
_codes: dict[DType, int] = {}
_dtypes: dict[int, DType] = {}

_exports: "weakref.WeakValueDictionary[int, _Export]" = weakref.WeakValueDictionary()
_is_exiting = False


class _Tensor(ctypes.Structure):
    """The C struct fa_tensor. The table's first field is the version."""

    _fields_ = (
        ("table", ctypes.POINTER(ctypes.c_uint32)),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint16),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


@cache
def bridge() -> Any:
    """Return the compiled half of the protocol. Raises ImportError if it was not compiled."""
    library = load_bridge()
    names = {"source": "_fa_source", "node": "_fa_node"}
    names |= {name: name for name in ("frozen", "cached", "start", "cancel")}
    set_objects(library, **{f"name_{key}": sys.intern(name) for key, name in names.items()})
    set_objects(library, codes=_codes, dtypes=_dtypes)
    set_objects(library, hook_wait=_wait, hook_failed=_export_error, hook_raise=_raise_error)
    last_at_exit(_close)
    return library


def _close() -> None:
    """Fail the tensors that Python can no longer resolve, and stop C code from entering Python."""
    global _is_exiting
    try:
        wait_for_unfinished()
    finally:
        _is_exiting = True
        bridge().bridge_close()
        for reference in _exports.valuerefs():  # an atomic copy, as other threads may add to it
            if (producer := reference()) is not None:
                producer.start()
    while bridge().bridge_close():
        time.sleep(0.001)


def _code_of(dtype: DType) -> int:
    if dtype not in _codes:
        code = next((code for code, name in _NAMES.items() if name == dtype.name), None)
        if code is None:
            raise DTypeError(f"C code cannot take {dtype}, which DLPack lacks. Cast the array.")
        _codes[dtype] = code
    return _codes[dtype]


def _dtype_of(tensor: _Tensor) -> DType:
    if (code := tensor.code) not in _NAMES or tensor.lanes != 1:
        raise DTypeError(
            f"The tensor has DLPack type code {code % 256}, with {code // 256} bits and "
            f"{tensor.lanes} lanes, which is not a supported dtype."
        )
    return _dtypes.setdefault(code, as_dtype(_NAMES[code]))


def export(array: Any) -> Any:
    """Return a capsule with a tensor for one of the library's arrays, without waiting for it.

    An array that is not frozen is copied, because C code may read the tensor at any later time.
    """
    if array.requires_grad:
        raise DTypeError(
            "This array requires a gradient, which passing it to C code would drop. "
            "Use ops.stop_gradient(x)."
        )
    library, code = bridge(), _code_of(array._fa_source.dtype)
    source = snapshot(array._fa_source, on_host=True)
    cell = source.pending
    if cell is None or (cell.poll() and cell.failure is None):
        values = source.resolve_nowait().peek() if source.cached is None else source.cached
        if values is not None and (capsule := library.bridge_export_ready(array, source, values)):
            return capsule
    elif type(source) is Pending and type(cell) is _Import and (capsule := cell.capsule):
        return capsule  # from C to C, with no Python in between
    return _Export(source).create_tensor(array, code)


class _Export:
    """The producer of a tensor for a source that is pending or lazy.

    The tensor keeps its producer alive. A lazy source is read only once C code asks for it.
    """

    _awaited: Cell[Any] | None = None
    _is_wanted = False

    def __init__(self, source: Source) -> None:
        self._source = source
        self._handle: list[object] = []
        self._outcomes: list[object] = []  # keeps alive what the tensor points to
        # Weak, so that a pending cell does not keep a tensor that C code has released.
        self._callback: Callback = partial(_advance_if_alive, weakref.ref(self))

    def create_tensor(self, array: object, code: int) -> Any:
        shape = self._source.shape
        sizes = (ctypes.c_ssize_t * len(shape))(*shape)
        capsule = bridge().bridge_export_pending(
            array, self._source, self, self._handle.append, len(shape), sizes, code
        )
        _exports[id(self)] = self
        self.advance()
        return capsule

    def start(self) -> None:
        self._is_wanted = True
        self.advance()

    def cancel(self) -> None:
        """Cancel the source's producer, or the read of a lazy source, if it has not started."""
        if (cell := self.advance()) is not None:
            cell.cancel()
        else:
            self._fail(CancelledError("The array was cancelled before it was read."))

    def block(self, timeout: float | None) -> None:
        """Block until the tensor is done or has made progress. Raises TimeoutError."""
        self._is_wanted = True
        if (cell := self.advance()) is not None:
            cell.block(timeout)
            self.advance()

    def advance(self) -> Cell[Any] | None:
        """Resolve or fail the tensor if possible. Otherwise return the cell to wait for, if any."""
        cell, values = self._source.pending, None
        if cell is None or (cell.poll() and cell.failure is None):
            with suppress(Exception):  # the read below raises it again, for the readers
                values = self._source.resolve_nowait().peek()
            cell = self._read() if values is None and self._is_wanted else None
            if cell is not None and cell.poll() and cell.failure is None:
                values = cell.value
        if values is not None:
            self._resolve(values)
        elif cell is not None and cell.failure is not None:
            self._fail(cell.failure.read())
        elif cell is not None and _is_exiting:
            self._fail(PendingError("Python exited before this array had its values."))
        elif cell is not None:
            self._awaited = cell
            cell.subscribe(self._callback)
            return cell
        return None

    def _read(self) -> Cell[NDArray]:
        """Return the job that reads the lazy source, and start it if no thread has done so."""
        job = Job(values_of, (self._source,)).repeat_after_fork()
        first: Job[NDArray] = vars(self).setdefault("_job", job)
        return job.after(None) if first is job and not _is_exiting else first

    def _resolve(self, values: NDArray) -> None:
        self._outcomes.append(values)
        if not bridge().bridge_set_outcome(self._handle[0], _READY, values, b""):
            self._resolve(copy_of(values))

    def _fail(self, error: BaseException) -> None:
        vars(self).setdefault("error", (error, error.__traceback__))
        message = (str(error) or type(error).__name__).replace("\0", "\\0")
        self._outcomes.append(encoded := message.encode(errors="backslashreplace"))
        statuses = (x for x in (_CANCELLED, _DROPPED) if isinstance(error, _ERRORS[x]))
        bridge().bridge_set_outcome(self._handle[0], next(statuses, _FAILED), None, encoded)

    def __del__(self) -> None:
        if self._awaited is not None:
            self._awaited.unsubscribe(self._callback)


def _advance_if_alive(reference: Callable[[], _Export | None], _: object) -> None:
    if (producer := reference()) is not None:
        try:
            producer.advance()
        except KeyboardInterrupt:  # or the readers in C would wait forever
            pool.post(partial(_advance_if_alive, reference, None))
            raise


def _export_error(error: BaseException) -> Any:
    """Return a capsule with a tensor that has failed with `error`."""
    cell: Cell[Source] = Cell()
    cell.fail(error)
    dtype = np.dtype(np.float32)
    return _Export(Pending(cell, (), dtype)).create_tensor(None, _code_of(dtype))


def _wait(tensor: Any, timeout: float | None) -> None:
    """Block on behalf of C code that runs on a Python thread. `tensor` is a producer or capsule."""
    with suppress(TimeoutError):
        if isinstance(tensor, _Export):
            tensor.block(timeout)
        else:
            _block_in_c(tensor, timeout)


def _raise_error(tensor: Any) -> NoReturn:
    """Raise the error of a failed tensor, which is given as its producer or as a capsule."""
    if isinstance(tensor, _Export):
        error, traceback = vars(tensor)["error"]
        raise error.with_traceback(traceback)  # or each raise would make the traceback longer
    raise _error_of(tensor, bridge().bridge_wait(tensor, 0))


def _error_of(capsule: Any, status: int) -> BaseException:
    if status not in _ERRORS:
        return RuntimeError(f"The tensor's producer gave the unknown status {status}.")
    message = bridge().bridge_error(capsule) or b"The producer failed, and gave no message."
    return _ERRORS[status](message.decode(errors="backslashreplace"))


def _block_in_c(capsule: Any, timeout: float | None) -> int:
    """Block in a tensor's own `wait`, and return its final status. Raises TimeoutError."""
    wait, released = bridge().bridge_wait, pool.release_slot()
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    try:
        while True:
            seconds = max(0.0, min(deadline - time.monotonic(), _SIGNAL_SECONDS))
            if status := wait(capsule, seconds):
                return int(status)
            if not time.monotonic() < deadline:
                raise TimeoutError(f"The result is still pending after {timeout} s.")
            check_cancelled()
    finally:
        if released:
            pool.reacquire_slot()


def is_capsule(x: object) -> bool:
    """Return whether `x` is a capsule of this protocol."""
    try:
        return bool(capsule_pointer(x, _CAPSULE_NAME))
    except ValueError:
        return False


def check_capsule(capsule: Any) -> _Tensor:
    """Return the tensor in a capsule. Raises DTypeError if this library cannot use the tensor."""
    if not is_capsule(capsule):
        raise DTypeError(
            f"{METHOD}() must return a capsule named {_CAPSULE_NAME.decode()!r}, not {capsule!r}."
        )
    tensor = _Tensor.from_address(capsule_pointer(capsule, _CAPSULE_NAME))
    if (version := tensor.table[0]) != VERSION:
        raise DTypeError(
            f"The tensor follows version {version} of the float-array protocol, but this "
            f"release knows only version {VERSION}. Upgrade float-array."
        )
    if (device := tensor.device[0]) != _CPU:
        raise DTypeError(f"The tensor is on DLPack device type {device}. Copy it to the CPU.")
    if not 0 <= tensor.ndim <= MAX_RANK:
        raise ShapeError(f"A tensor has 0 to {MAX_RANK} dimensions, not {tensor.ndim}.")
    return tensor


def import_capsule(capsule: Any) -> Source:
    """Return a frozen source for the tensor in a capsule, without waiting or copying."""
    cell = _Import(capsule, check_capsule(capsule))
    if cell.poll() and cell.failure is None:
        return cell.value
    return Pending(cell, cell.shape, cell.dtype)


class _Import(Cell[Source]):
    """A cell that takes its outcome from a tensor of the C protocol.

    A reader that blocks waits in the tensor itself. The tensor's subscription keeps the cell alive
    only while the cell has callbacks. So dropping an array that nothing depends on releases the
    tensor at once, and its producer can see that nobody wants it.
    """

    capsule: Any = None  # None once the cell is done
    _is_subscribed = False

    def __init__(self, capsule: Any, tensor: _Tensor) -> None:
        super().__init__()
        self.shape, self.dtype = as_shape(tensor.shape[: tensor.ndim]), _dtype_of(tensor)
        self._bridge, self._tensor = bridge(), tensor
        self._waiting: dict[Callback, _Import] = {}  # this cell, once for each of its callbacks
        self.capsule = capsule

    def poll(self) -> bool:
        return super().poll() or self._take_outcome()

    def resume(self) -> bool:
        return self._take_outcome()

    def stop(self) -> bool:
        if not self.poll() and (capsule := self.capsule):
            self._bridge.bridge_cancel(capsule)
            self.poll()
        return False  # only the producer decides whether the tensor is cancelled

    def block(self, timeout: float | None = None) -> None:
        if not self.poll() and (capsule := self.capsule):
            self._set_status(capsule, _block_in_c(capsule, timeout))

    def subscribe(self, callback: Callback, *, urgent: bool = False) -> None:
        super().subscribe(callback, urgent=urgent)
        self._waiting[callback] = self
        if self.poll() or not (capsule := self.capsule):
            self._waiting.clear()
        elif not self._is_subscribed:  # if two threads both subscribe, that does no harm
            if self._bridge.bridge_subscribe(capsule, partial(self._on_done, self._waiting)):
                self.fail(MemoryError("The tensor's producer could not register a callback."))
            self._is_subscribed = True

    def unsubscribe(self, callback: Callback) -> None:
        self._waiting.pop(callback, None)
        super().unsubscribe(callback)

    @staticmethod
    def _on_done(waiting: "dict[Callback, _Import]") -> None:
        for cell in set(waiting.copy().values()):
            # The bridge has only one thread, so a callback that could block runs on the pool.
            if all(cell._callbacks.copy().values()):
                cell.poll()
            else:
                pool.post(cell.poll)

    def _take_outcome(self) -> bool:
        """Resolve or fail this cell if the tensor is done, and return whether the cell is done."""
        if (capsule := self.capsule) and (status := self._bridge.bridge_wait(capsule, 0)):
            self._set_status(capsule, status)
        return self.done

    def _set_status(self, capsule: Any, status: int) -> None:
        tensor = self._tensor
        if status != _READY:
            self.fail(_error_of(capsule, status))
        elif not (address := tensor.data or 0) and 0 not in self.shape:
            self.fail(ShapeError(f"The tensor of shape {self.shape} is ready, but has no data."))
        else:
            memory = Memory(address + tensor.byte_offset, capsule, True)
            source = owned(values := self._bridge.bridge_values(capsule, self.dtype, memory))
            source.readonly_view = values
            self.resolve(source if values.flags.aligned else owned(copy_of(values)))
        self.capsule = None
        self._waiting.clear()

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # An error that nobody has read is logged, as for any other background work.
        if self.capsule and not _exiting() and self._bridge.bridge_wait(self.capsule, 0) == _FAILED:
            self.poll()
