"""Arguments and results that are more than a plain array in a plain container."""

import collections
import contextlib
import ctypes
import dataclasses
import io
import multiprocessing
import shutil
import threading
import weakref
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import anyio
import cffi
import h5py
import numpy as np
import pytest

import float_array as fa
from float_array.sources.foreign.reachability import COUNTS_ARE_EXACT
from tests.platforms import optional, posix_only
from tests.support import PATIENCE, run_python
from tests.workers import probes

pd, torch, xr = map(optional, ["pandas", "torch", "xarray"])


def seen_after(argument, read, change):
    """Return what a submitted function reads if it starts only after `change()`."""
    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gate.wait, PATIENCE)
        future = fa.submit(read, argument, executor=pool)
        change()
        gate.set()
        return future.result()


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda x: xr.Dataset({"a": ("i", x)}), lambda data: data.a[0].item()),
        (lambda x: collections.UserList([x]), lambda rows: rows[0][0]),
        (lambda x: np.array([x, x[:1]], object), lambda rows: rows[0][0]),
        (lambda x: x.view([("a", "f8")])[0], lambda row: row["a"]),
        (lambda x: cffi.FFI().from_buffer("double[]", x), lambda values: values[0]),
        (lambda x: [*range(100), x], lambda items: items[-1][0]),
    ],
)
def test_a_wrapped_argument_is_a_snapshot(wrap, read):
    values = np.zeros(2)
    assert seen_after(wrap(values), read, lambda: values.fill(1)) == 0


def test_a_container_with_arrays_is_copied_and_one_without_is_not():
    window = collections.deque([fa.FloatBuffer([1])], maxlen=1)
    assert seen_after(window, lambda x: x[0].item(), lambda: window.append(None)) == 1
    fa.submit(list.append, log := [], 1).result()
    assert log == [1]


@dataclasses.dataclass(eq=False)
class Node:
    values: object
    neighbours: list


def lattice(depth):
    node = Node(np.zeros(1), [])
    for _ in range(depth):
        node = Node(None, [node, node])
    return node


@pytest.mark.parametrize("depth", [45, 500])
def test_a_graph_is_searched_once_for_each_node_however_many_paths_it_has(depth):
    def is_joined(node):
        return node.neighbours[0] is node.neighbours[1]

    graph = lattice(depth)
    assert fa.submit(is_joined, graph).result() and is_joined(fa.submit(lambda: graph).result())


def test_parameters_bring_their_gradients_and_stay_with_a_module_that_is_returned():
    def built():
        module = torch.nn.Linear(2, 2)
        return module, list(module.parameters())

    module, parameters = fa.submit(built).result()
    assert parameters[0] is module.weight
    module(torch.ones(2)).sum().backward()
    norm = fa.submit(torch.nn.utils.clip_grad_norm_, parameters, 1e9).result()
    assert norm.item() == pytest.approx(6**0.5)
    with ProcessPoolExecutor(1, multiprocessing.get_context(probes.QUICKEST_START)) as pool:
        assert fa.submit(len, module.weight, executor=pool).result() == 2


@pytest.mark.skipif(not COUNTS_ARE_EXACT, reason="without the GIL, every result is copied")
def test_a_fresh_memmap_still_writes_to_its_file_and_a_reused_one_is_copied(tmp_path):
    mapped = fa.submit(np.lib.format.open_memmap, tmp_path / "x.npy", "w+", "f4", (2,)).result()
    mapped[:] = 1
    copies = [fa.submit(take).result() for take in (lambda: mapped, lambda: mapped[:1])]
    mapped[:] = 2
    assert np.load(tmp_path / "x.npy").tolist() == [2, 2]
    assert [(type(x), x[0]) for x in copies] == [(np.ndarray, 1)] * 2


@pytest.mark.parametrize("wrap", [lambda x: xr.DataArray(x), lambda x: pd.DataFrame(x, copy=False)])
def test_a_new_wrapper_of_a_reused_buffer_is_copied(wrap):
    def infer(number, out=np.zeros((1, 1))):  # noqa: B008
        out[:] = number
        return wrap(out)

    results = [fa.submit(infer, number).result() for number in range(3)]
    assert [np.asarray(x).item() for x in results] == [0, 1, 2]


def test_a_reused_dict_of_frozen_arrays_is_copied():
    def batches():
        batch = {"ids": [0]}
        for number in range(4):
            batch["x"], batch["ids"][0] = fa.FloatScalar(number), number
            yield batch

    seen = [(batch["x"].item(), *batch["ids"]) for batch in fa.prefetch(batches())]
    assert seen == [(0, 0), (1, 1), (2, 2), (3, 3)]


def test_a_pools_thread_may_resolve_futures_with_one_buffer():
    out, arrays = np.zeros(1, np.float32), []

    def produce(future, number):
        out[:] = number
        future.set_result(out)

    with ThreadPoolExecutor(1) as pool:
        for number in range(3):
            arrays.append(fa.DeferredFloatArray(future := Future(), 1))
            pool.submit(produce, future, number).result()
    assert [x.item() for x in arrays] == [0, 1, 2]


@pytest.mark.parametrize(
    "backend", ["asyncio", pytest.param("trio", marks=posix_only("trio does not start under Wine"))]
)
def test_a_generator_can_be_closed_once_its_prefetcher_is(backend):
    async def frames():
        try:
            yield 1
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    async def main():
        async with contextlib.aclosing(frames()) as items:
            async with contextlib.aclosing(fa.prefetch(items)) as ahead:
                assert await anext(ahead) == 1
            assert ended

    ended = []
    anyio.run(main, backend=backend)


def test_an_array_sent_by_reference_outlives_the_file_that_was_replaced(tmp_path):
    def message(number):
        fa.save({"x": np.full(1 << 17, number)}, tmp_path / "x.safetensors")
        return ForkingPickler.dumps(fa.load(tmp_path / "x.safetensors")["x"])

    messages = [message(number) for number in range(3)]
    assert [ForkingPickler.loads(each)[0].item() for each in messages] == [0, 1, 2]


@pytest.mark.slow
@posix_only("forks")
def test_a_forked_process_waits_for_its_saves_arrays(tmp_path):
    code = """
        import multiprocessing, threading
        def child():
            x, writer = fa.promise(fa.Spec(4))
            fa.save_async({"x": x}, sys.argv[1])
            timer = threading.Timer(0.3, writer.finish)
            timer.daemon = True
            timer.start()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    """
    run_python(code, tmp_path / "out")
    assert list(fa.load(tmp_path / "out")) == ["x"]


def test_an_hdf5_file_that_is_rewritten_raises(tmp_path):
    for number in (1, 2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["x"] = np.full(number << 14, number)
    with h5py.File(tmp_path / "1.h5") as file:
        x = fa.chunked(file["x"])
        shutil.copyfile(tmp_path / "2.h5", tmp_path / "1.h5")
        with pytest.raises(fa.FormatError, match="rewritten"):
            x.data()


def test_a_copy_releases_the_bytes_that_it_was_loaded_from():
    fa.save({"x": np.ones((100, 100))}, stream := io.BytesIO())
    x = fa.load(stream)["x"]
    content, corner = weakref.ref(x._fa_source.file), x[:2, :2].copy()
    assert corner.data().sum() == 4
    del x
    assert content() is None


def test_a_pointer_to_bytes_takes_any_dtype():
    values = np.float32([1, 2])
    pointer = values.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
    assert fa.ExternalFloatArray(pointer, shape=2, dtype="float32").tolist() == [1, 2]


@pytest.mark.parametrize(
    ("saved", "old"),
    [
        (collections.Counter({3: 1, 6: 1}), collections.Counter({2: 1})),
        ({100: 0.5}, {}),
        ({"enc.0": {1: 2}}, {}),
        ([{"loss": 1}], [{"loss": 5}, {"loss": 6}]),
        ([{"loss": 1}], []),
        ({"loss": 1}, None),
        (None, {"loss": 1}),
    ],
)
def test_resuming_restores_plain_containers_with_their_own_keys(saved, old, tmp_path):
    fa.save({"w": torch.zeros(1), "state": saved}, tmp_path)
    out = fa.to_torch(fa.load(tmp_path), out={"w": torch.ones(1), "state": old})
    assert out["state"] == saved and type(out["state"]) is type(saved)
