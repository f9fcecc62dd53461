"""Programs that reuse their buffers and files, fork, or exit early, with default settings."""

import argparse
import array
import asyncio
import collections
import ctypes
import dataclasses
import enum
import io
import multiprocessing
import os
import pickle
import threading
import types
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import anyio
import cffi
import numpy as np
import pandas as pd
import pytest
import torch

import float_array as fa
from float_array import ops
from float_array.sources.foreign.reachability import COUNTS_ARE_EXACT
from tests.support import PATIENCE, run_python, same_bits

needs_counts = pytest.mark.skipif(
    not COUNTS_ARE_EXACT, reason="without the GIL, results are copied"
)


@dataclasses.dataclass(frozen=True, slots=True)
class Frame:
    item: object


Pair = collections.namedtuple("Pair", "item other")

# Each function wraps the memory of a float32 ndarray in another kind of buffer.
BUFFERS = {
    "ndarray": lambda v: v,
    "strided": lambda v: v[::-1],
    "masked": np.ma.asarray,
    "records": lambda v: v.view([("x", "f4")]),
    "memoryview": memoryview,
    "ctypes": np.ctypeslib.as_ctypes,
    "tensor": torch.from_numpy,
    "parameter": lambda v: torch.nn.Parameter(torch.from_numpy(v)),
    "series": lambda v: pd.Series(v, copy=False),
    "borrowed": fa.asarray,
}
CONTAINERS = {
    "alone": (lambda x: x, lambda c: c),
    "list": (lambda x: [1, x], lambda c: c[1]),
    "named tuple": (lambda x: Pair(x, 1), lambda c: c.item),
    "deque": (lambda x: collections.deque([x], 3), lambda c: c[0]),
    "dataclass": (Frame, lambda c: c.item),
    "namespace": (lambda x: types.SimpleNamespace(item=x), lambda c: c.item),
    "arguments": (lambda x: argparse.Namespace(item=x), lambda c: c.item),
    "ordered": (lambda x: collections.OrderedDict(item=x), lambda c: c["item"]),
    "user dict": (lambda x: collections.UserDict(item=x), lambda c: c["item"]),
    "chain": (lambda x: collections.ChainMap({}, {"item": x}), lambda c: c["item"]),
    "proxy": (lambda x: types.MappingProxyType({"item": x}), lambda c: c["item"]),
}


def total(buffer):
    buffer = buffer.detach() if isinstance(buffer, torch.Tensor) else buffer
    return float(np.asarray(buffer).view(np.float32).sum())


def random_tree(rng, values):
    """Nest a buffer on `values` in random containers. Also return a function that unnests it."""
    tree, getters = BUFFERS[rng.choice(list(BUFFERS))](values), []
    for name in rng.choice(list(CONTAINERS), rng.integers(4)):
        tree = CONTAINERS[name][0](tree)
        getters.insert(0, CONTAINERS[name][1])

    def nodes(node):
        return [node, *[node := getter(node) for getter in getters]]

    return tree, nodes


def test_no_write_after_a_call_or_a_function_returns_is_seen():
    rng = np.random.default_rng(0)
    for _ in range(400):
        given, output = np.ones(4, np.float32), np.zeros(4, np.float32)
        (argument, inside), (result, within) = random_tree(rng, given), random_tree(rng, output)
        gate, writer = fa.promise(fa.Spec(1))

        def fn(_, seen, inside=inside, output=output, result=result):
            output[:] = total(inside(seen)[-1])
            return [type(x) for x in inside(seen)], result

        future = fa.submit(fn, gate, argument)
        given[:] = 9
        writer.finish()
        kinds, returned = future.result(PATIENCE)
        output[:] = -1
        assert total(within(returned)[-1]) == 16 and total(inside(argument)[-1]) == 36
        for old, new in zip(inside(argument), kinds, strict=True):
            assert type(old) is new or isinstance(old, fa.BaseFloatArray)
        for old, new in zip(within(result), within(returned), strict=True):
            assert type(old) is type(new) or isinstance(old, fa.BaseFloatArray)


LATE_READERS = {
    "submit": lambda x, gate: fa.submit(lambda a, _: a, x, gate, returns=x),
    "op": lambda x, gate: gate + x,
    "copy": lambda x, _: fa.asarray(x).copy(),
    "materialize": lambda x, _: fa.asarray(x).materialize(),
    "shared memory": lambda x, _: fa.to_shared_memory(x),
    "chunked": lambda x, _: fa.chunked(x) * 1,
    "chunked snapshot": lambda x, _: fa.chunked(x).snapshot(),
    "joined": lambda x, _: fa.concatenate([x]),
    "cast": lambda x, _: fa.cast({"x": x}, "float32")["x"],
    "average": lambda x, _: fa.average([{"x": x}])["x"],
    "adopted view": lambda x, _: fa.FloatBuffer.adopt(x),
    "deferred": lambda x, _: fa.DeferredFloatArray(x),
    "prefetch": lambda x, _: fa.asarray(next(fa.prefetch([x]))),
    "user op": lambda x, _: ops.Op("same", lambda _: x, lambda spec: spec)(
        fa.FloatBuffer(x)
    ).wait(),
}


@pytest.mark.parametrize("call", LATE_READERS)
def test_a_call_keeps_the_values_of_its_input_at_any_size_and_stride(call):
    rng = np.random.default_rng(0)
    for size in (3, 700):
        ring = rng.random((2, size, size), np.float32)
        x, (gate, writer) = ring[0].T[:: rng.choice([1, -2])], fa.promise(fa.Spec(1))
        expected, result = x.copy(), LATE_READERS[call](x, gate)
        ring[:] = -1
        writer.finish()
        same_bits(result, expected)


@pytest.mark.parametrize("make", [bytearray, lambda b: array.array("B", b)])
def test_bytes_that_can_change_are_copied_both_ways(make):
    buffer, (gate, writer) = make(b"\1\2"), fa.promise(fa.Spec(1))
    future = fa.submit(lambda _, given: (given, buffer), gate, buffer)
    buffer[0] = 7
    writer.finish()
    given, returned = future.result()
    buffer[0] = 8
    assert (type(given), given[0], returned[0]) == (type(buffer), 1, 7)


def test_tensors_stay_tied_and_pass_their_gradients_on():
    layer = torch.nn.Linear(2, 2)
    tied = {"a": layer.weight.detach(), "b": layer.weight.detach()}
    assert fa.submit(lambda x: x["a"].data_ptr() == x["b"].data_ptr(), tied).result()
    fa.submit(lambda weight: weight.sum().backward(), layer.weight).result()
    assert layer.weight.grad.sum() == 4


FRESH = {
    "whole": lambda v: v,
    "view": lambda v: v.reshape(2, 2).T,
    "parts": lambda v: {"a": v[:2], "b": [Frame(v[2:])]},
    "bytearray": lambda v: np.frombuffer(bytearray(v)),
    "tensor": lambda v: torch.ones(4),
}


def first_address(tree):
    tree = tree["a"] if isinstance(tree, dict) else tree
    return tree.data_ptr() if isinstance(tree, torch.Tensor) else tree.ctypes.data


@needs_counts
@pytest.mark.parametrize("kind", FRESH)
def test_a_fresh_result_is_not_copied(kind):
    addresses = []

    def fn():
        result = FRESH[kind](np.ones(4, np.float32))
        addresses.append(first_address(result))
        return result

    assert first_address(fa.submit(fn).result()) == addresses[0]
    if kind == "whole":
        assert first_address(fa.submit(fn, returns=fa.Spec(4)).data()) == addresses[1]


def test_a_result_that_only_a_kept_memoryview_can_reach_is_copied():
    view = memoryview(bytearray(16))
    reused = fa.submit(lambda: np.frombuffer(view, "f4"), returns=fa.Spec(4)).wait()
    view[3] = 64
    assert not reused.data().any()


def test_a_future_of_the_users_own_is_copied_only_if_its_producer_keeps_the_array():
    kept, gate, addresses = np.zeros(4, np.float32), threading.Event(), []

    def fn(is_fresh):
        assert gate.wait(PATIENCE)
        result = np.zeros(4, np.float32) if is_fresh else kept
        addresses.append(result.ctypes.data)
        return result

    with ThreadPoolExecutor(1) as pool:
        fresh, reused = (fa.DeferredFloatArray(pool.submit(fn, x), 4) for x in (True, False))
        gate.set()
    kept[:] = 1
    assert not reused.data().any()
    assert (fresh.data().ctypes.data == addresses[0]) == COUNTS_ARE_EXACT


def test_a_view_of_a_promises_buffer_cannot_change_it_after_finish():
    x, writer = fa.promise(fa.Spec(4))
    row = writer.buffer[:2]
    writer.finish()
    row[:] = 1
    assert not x.data().any()


OUTPUT = torch.zeros(4)


def into_output(value):
    return OUTPUT.fill_(value)


@pytest.mark.slow
def test_a_worker_process_may_reuse_its_output_tensor_and_take_futures():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        results = [fa.submit(into_output, i, executor=pool).result() for i in range(3)]
        assert [x[0].item() for x in results] == [0, 1, 2]
        future = Future()
        size = fa.submit(np.size, future, executor=pool)
        future.set_result(fa.FloatBuffer(np.ones((5, 4))))
        assert size.result(PATIENCE) == 20


def test_a_future_among_the_arguments_gives_its_result_or_its_error():
    good, bad = Future(), Future()
    size, failed = fa.submit(lambda x: x["a"].size, {"a": good}), fa.submit(len, bad)
    good.set_result(np.ones((5, 4))), bad.set_exception(KeyError())
    assert size.result(PATIENCE) == 20 and isinstance(failed.exception(PATIENCE), KeyError)


@pytest.mark.parametrize("size", [4, 1 << 17])
@pytest.mark.parametrize("convert", [torch.as_tensor, torch.from_dlpack, torch.asarray])
def test_torch_cannot_write_to_an_array(tmp_path, convert, size):
    fa.save({"x": np.ones((2, size), np.float32)}, tmp_path)
    loaded = fa.load(tmp_path)["x"]
    for x in (loaded, fa.FloatBuffer(loaded), fa.to_shared_memory(loaded).wait()):
        assert [convert(x[0]).mul_(2)[0].item() for _ in range(2)] == [2, 2]
        assert x.data().sum() == x.sum().item() == 2 * size
        address = x.data().ctypes.data
        assert (
            torch.from_dlpack(x, copy=False).data_ptr() == np.from_dlpack(x).ctypes.data == address
        )


@pytest.mark.parametrize("name", ["x.pt", "x.npz", "x.safetensors"])
def test_only_safetensors_is_mapped_by_default_and_a_rewritten_file_raises(tmp_path, name):
    fa.save({"x": np.ones(1 << 19, np.float32)}, path := tmp_path / name)
    os.utime(path, (1, 1))
    default, mapped = fa.load(path)["x"], fa.load(path, mmap=True)["x"]
    assert (default._fa_source.peek() is None) == (name != "x.safetensors")
    assert mapped._fa_source.peek() is not None
    path.write_bytes(path.read_bytes())
    for read in (default.data, mapped.data, mapped[:2].data, mapped.sum().data):
        with pytest.raises(fa.FormatError, match="rewritten in place"):
            read()


@pytest.mark.slow
def test_a_model_that_was_resumed_from_a_torch_file_can_be_saved_over_it(tmp_path):
    code = """
        import torch
        model = torch.nn.Linear(512, 512)
        torch.save(model.state_dict(), "last.pt")
        model.load_state_dict(fa.to_torch(fa.load("last.pt")), assign=True)
        torch.save(model.state_dict(), "last.pt")
        assert fa.digest(fa.load("last.pt")) == fa.digest(model.state_dict())
    """
    run_python(code, cwd=tmp_path)


def test_frozen_is_true_only_where_nothing_can_change(tmp_path):
    assert not fa.chunked(np.ones(2)).frozen and fa.chunked(np.ones(2), frozen=True).frozen
    np.save(path := tmp_path / "x.npy", np.ones(8))
    os.utime(path, (1, 1))
    assert not fa.chunked(np.load(path, "r+")).frozen
    on_disk = fa.chunked(np.load(path, "r"))
    np.save(path, np.zeros(8))
    with pytest.raises(fa.FormatError, match="rewritten in place"):
        on_disk.data()
    buffers = []
    data = pickle.dumps(fa.FloatBuffer([1.0]), 5, buffer_callback=buffers.append)
    assert not pickle.loads(data, buffers=[bytearray(buffers[0])]).frozen


@pytest.mark.parametrize("kind", ["BytesIO", "bytearray", "file"])
def test_a_map_keeps_its_values_when_the_buffer_that_it_was_loaded_from_is_reused(tmp_path, kind):
    with io.BytesIO() if kind != "file" else open(tmp_path / "x", "w+b") as stream:
        fa.save({"x": np.ones(4)}, stream)
        content = bytearray(stream.getvalue()) if kind == "bytearray" else bytearray()
        weights = fa.load(content or stream)
        content[:] = bytes(len(content))
        stream.seek(0)
        fa.save({"x": np.zeros(4)}, stream)
    assert weights["x"].frozen and weights["x"].data().all()


@pytest.mark.parametrize(
    "copy", [lambda x: x.copy(), lambda x: x[:2, :2].copy(), lambda x: x[0].flatten()]
)
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_copy_releases_the_frame(copy, is_pending):
    slot, freed = np.ones((48, 64), np.uint8), threading.Event()
    frame = fa.ExternalFloatArray.from_address(
        slot.ctypes.data, slot.shape, "uint8", release=freed.set, frozen=True
    )
    if is_pending:
        frame = fa.DeferredFloatArray(future := Future(), slot.shape, "uint8")[1:], frame
        kept = copy(frame[0])
        future.set_result(frame[1])
        del future
    else:
        kept = copy(frame)
    del frame
    assert freed.wait(PATIENCE) and kept.data().all()


def camera(wrap):
    buffer = np.zeros(1, np.float32)
    for i in range(6):
        buffer[0] = i
        yield wrap(buffer)


@pytest.mark.parametrize("wrap", [fa.asarray, torch.from_numpy, lambda x: x])
def test_prefetch_copies_a_buffer_that_is_reused(wrap):
    frames = [*fa.prefetch(camera(lambda x: {"image": wrap(x)}))]
    assert [x["image"][0].item() for x in frames] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_prefetch_gives_an_item_as_soon_as_it_is_available(backend):
    async def main():
        answered = [anyio.Event() for _ in range(3)]

        async def requests():
            for number, event in enumerate(answered):
                yield number
                await event.wait()

        with anyio.fail_after(PATIENCE):
            async for number in fa.prefetch(requests()):
                answered[number].set()
            return number

    assert anyio.run(main, backend=backend) == 2


def test_async_prefetch_leaves_no_task_when_its_consumer_stops():
    async def main():
        async def endless():
            yield 1
            await asyncio.Event().wait()

        async for _ in fa.prefetch(endless()):
            break
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=PATIENCE)
        return len(asyncio.all_tasks())

    assert asyncio.run(main()) == 1


class Phase(enum.Enum):
    WARM, COOL = "warm", "cool"


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase


def test_resuming_in_place_restores_the_plain_values(tmp_path):
    def state(n, phase, **more):
        group = {"lr": n / 10, "betas": (n, n), **more}
        pair = (torch.full((2,), n), n)
        return {"groups": [group], "progress": Progress(n, phase), "pair": pair}

    fa.save(state(7, Phase.COOL, initial_lr=0.5), tmp_path)
    out = fa.to_torch(fa.load(tmp_path), out=state(0, Phase.WARM))
    assert out["groups"] == [{"lr": 0.7, "betas": (7, 7), "initial_lr": 0.5}]
    assert out["progress"] == Progress(7, Phase.COOL) and out["pair"][1] == out["pair"][0][0] == 7
    with pytest.raises(fa.DTypeError, match="cannot take"):
        fa.to_torch((torch.ones(2), 1), out=(unwritten := torch.zeros(2), 0))
    assert not unwritten.any()


@pytest.mark.slow
def test_a_forked_child_redoes_the_librarys_pending_work_but_no_submitted_call(tmp_path):
    code = """
        import os, threading
        parent, begun, forked = os.getpid(), threading.Event(), threading.Event()

        def ones(box):
            begun.set()
            assert os.getpid() != parent or forked.wait(60)
            return np.ones(8, np.float32)[box]

        def note(_):
            open(f"ran-in-{os.getpid()}", "w").close()

        lazy = fa.from_chunks(ones, 8)
        kept = lazy.materialize()
        results = [kept, fa.to_shared_memory(lazy), (kept * 4 + kept) / 5, lazy.sum() / 8]
        users = fa.submit(note, kept)
        assert begun.wait(60)
        if not (child := os.fork()):
            good = all((x.data(timeout=60) == 1).all() for x in results[::-1])
            os._exit(not (good and isinstance(users.exception(60), fa.PendingError)))
        forked.set()
        assert os.waitpid(child, 0)[1] == 0 and users.result() is None
        assert os.listdir() == [f"ran-in-{parent}"]
    """
    run_python(code, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", ["fa.save_async(weights, 'out')", "fa.Channel('out').publish(weights)"]
)
@pytest.mark.parametrize("arrives", [True, False])
def test_the_exit_waits_for_a_saves_arrays_and_then_says_what_was_not_saved(
    tmp_path, call, arrives
):
    code = f"""
        import threading
        from float_array.checkpoints import save
        x, writer = fa.promise(fa.Spec(4))
        if {arrives}:  # only once the exit has begun to wait for it
            waiting = threading.Event()
            save.was_interrupted = waiting.set
            threading.Thread(target=lambda: (waiting.wait(), writer.finish()), daemon=True).start()
        else:
            save.EXIT_WAIT_SECONDS = 0.1
        weights = {{"frame": x}}
        {call}
    """
    stderr = run_python(code, cwd=tmp_path).stderr
    assert bool([*tmp_path.rglob("*.safetensors")]) == arrives
    assert ('"frame" stayed pending' in stderr and "/out" in stderr) != arrives


def test_bytes_of_an_array_are_its_bytes():
    assert bytes(fa.asarray(np.int16([1, 2]))) == b"\1\0\2\0"


def test_nulls_of_pandas_are_refused_and_nan_is_not():
    column = pd.Series([1, None, 2**53 + 1], dtype="Int64")
    for nulls in (
        column,
        column.array,
        column.to_frame(),
        pd.Index(column),
        column.astype("category"),
    ):
        with pytest.raises(fa.DTypeError, match="nulls"):
            fa.asarray(nulls)
    assert fa.asarray(column.dropna()).tolist() == [1, 2**53 + 1]
    assert np.isnan(fa.asarray(pd.Series([np.nan])).item())


@pytest.mark.slow
def test_pointers_capsules_and_numbas_ufuncs_are_accepted():
    import numba

    memory, ffi = (ctypes.c_double * 3)(1, 2, 3), cffi.FFI()
    typed = ctypes.cast(memory, ctypes.POINTER(ctypes.c_double))
    for pointer in (typed, memory, ctypes.byref(memory), ffi.new("double[]", [1, 2, 3])):
        assert fa.ExternalFloatArray.from_address(pointer, 3).tolist() == [1, 2, 3]
    for pointer in (ctypes.cast(memory, ctypes.c_void_p), ffi.from_buffer(memory)):
        assert fa.ExternalFloatArray.from_address(pointer, 3, "float64").tolist() == [1, 2, 3]
    assert fa.ExternalFloatArray(typed, shape=3).tolist() == [1, 2, 3]
    capsule = torch.ones(2, dtype=torch.bfloat16).__dlpack__()
    assert fa.asarray(capsule).tolist() == [1, 1]
    with pytest.raises(fa.DTypeError, match="unused capsule"):
        fa.asarray(capsule)
    assert numba.vectorize(lambda a: a * 2)(fa.FloatBuffer([1, 2])).tolist() == [2, 4]


def test_a_lazy_array_honours_a_timeout_and_the_next_call_joins_that_read():
    gate, calls = threading.Event(), []
    x = fa.from_chunks(lambda box: calls.append(gate.wait(PATIENCE)) or np.ones(2, "f4"), 2)
    with pytest.raises(TimeoutError):
        x.data(timeout=0)
    gate.set()
    assert x.data(timeout=PATIENCE).all() and calls == [True]


def test_a_maps_timeout_names_the_tensors_that_are_pending():
    late, _writer = fa.promise(fa.Spec(1))
    with pytest.raises(TimeoutError, match='waiting for "b"'):
        fa.WeightMap({"a": np.ones(1), "b": late}).wait(0)


def test_a_loaded_array_crosses_multiprocessing_by_reference(tmp_path):
    fa.save({"x": np.ones((4, 1 << 17), np.float32)}, tmp_path)
    x = fa.load(tmp_path)["x"]
    pickled = ForkingPickler.dumps(x[1:])
    fa.save({"x": np.zeros(1)}, tmp_path)
    received = pickle.loads(pickled)
    assert len(pickled) < 5000 and received.data().all() and received._fa_source.peek() is not None
    assert pickle.loads(ForkingPickler.dumps(x)).data().all()  # by value, since it is replaced


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "fa.to_shared_memory(x).wait()",
        "fa.Channel().publish({'x': x}).result()",
        "fa.submit(len, x, executor=pool).result()",
        "fa.submit(np.ones, 1 << 20, executor=pool).result()",
    ],
)
def test_a_lack_of_shared_memory_states_the_bytes_needed(call):
    code = f"""
        import resource
        from concurrent.futures import ProcessPoolExecutor
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        x = np.ones(1 << 20)
        with ProcessPoolExecutor(1) as pool:
            {call}
    """
    stderr = run_python(code, check=False).stderr
    assert "(8.0 MiB) of shared memory" in stderr or "(8.1 MiB) of shared memory" in stderr, stderr
