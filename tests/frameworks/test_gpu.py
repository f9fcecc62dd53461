"""Each test runs on a model of CUDA's ordering, and on a real GPU if there is one."""

import multiprocessing
import pickle
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import float_array as fa
from float_array.frameworks.torch import cuda_upload
from float_array.sources.foreign import cuda
from float_array.system import CORES
from tests.frameworks.gpus import ModelGpu, RealGpu
from tests.frameworks.tensors import DTYPES, holds, random_bits, tensor_of
from tests.support import PATIENCE, file_tensor, random_view, same_bits

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


@pytest.fixture(params=["model", pytest.param("real", marks=needs_gpu)])
def gpu(request, monkeypatch):
    return ModelGpu(monkeypatch) if request.param == "model" else RealGpu()


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (cuda, cuda_upload):
        monkeypatch.setattr(module, "PINNED_BYTES", 256)
    monkeypatch.setattr("float_array.sources.scan.TRANSFER_BYTES", 256)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_every_dtype_goes_to_the_gpu_and_back_bit_for_bit(gpu, small_blocks):
    arrays = {name: random_bits(name) for name in DTYPES}
    arrays |= {"scalar": np.float32(3), "empty": ramp(0, 3)}
    tensors = fa.to_torch(arrays, device="cuda")
    for name, values in arrays.items():
        assert tensors[name].is_cuda
        holds(tensors[name], values)
        same_bits(fa.asarray(tensors[name]), values)
        same_bits(fa.asarray(tensors[name]).snapshot(), values)


def test_files_lazy_arrays_and_views_stream_to_the_gpu(gpu, tmp_path):
    values = ramp(1500, 2100)
    stored = file_tensor(tmp_path / "x.safetensors", values, misalign=1)
    arrays = [stored, stored.T, stored[::-2, 5], fa.blockwise(np.negative, stored), values.T]
    expected = [values, values.T, values[::-2, 5], -values, values.T]
    for tensor, wanted in zip(fa.to_torch(arrays, device="cuda"), expected, strict=True):
        holds(tensor, wanted)


def test_pinned_memory_depends_on_the_block_and_not_the_tensor(monkeypatch, tmp_path):
    gpu = ModelGpu(monkeypatch)
    monkeypatch.setattr("float_array.sources.scan.CORES", 2)
    tensor = fa.to_torch(fa.chunked(ramp(12, 1 << 20)), device="cuda")
    fa.save({"x": tensor}, tmp_path)
    assert 0 < gpu.most_pinned <= 16 << 20
    same_bits(fa.load(tmp_path)["x"], ramp(12, 1 << 20))


def test_each_tensor_is_freed_on_its_own_and_tied_ones_stay_tied(gpu):
    tied = fa.FloatBuffer(ramp(4))
    tensors = fa.to_torch({"a": tied, "b": ramp(5), "c": tied}, device="cuda")
    assert tensors["a"] is tensors["c"]
    storage = weakref.ref(tensors.pop("b").untyped_storage())
    assert storage() is None


def test_a_failed_read_reaches_the_caller(gpu):
    with pytest.raises(ZeroDivisionError):
        fa.to_torch([ramp(9), fa.from_chunks(lambda _: 1 / 0, (4,))], device="cuda")


def test_out_is_filled_after_the_work_queued_on_the_callers_stream(gpu, small_blocks):
    out = {"a": gpu.put(torch.zeros(40, 30)), "b": gpu.put(torch.zeros(30, 40)).T}
    out["on the host"] = torch.zeros(40, 30)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for tensor in out.values():
            tensor.add_(1)
        fa.to_torch({name: ramp(40, 30) for name in out}, out=out)
        for tensor in out.values():
            holds(tensor, ramp(40, 30))


def test_two_tensors_on_the_gpu_can_be_swapped_through_out(gpu):
    a, b = gpu.put(torch.zeros(5)), gpu.put(torch.ones(5))
    fa.to_torch([b, a], out=[a, b])
    assert (a.cpu().sum(), b.cpu().sum()) == (5, 0)


def test_a_borrowed_tensor_shows_the_writes_queued_on_any_stream(gpu):
    tensor = gpu.put(torch.zeros(6))
    torch.cuda.synchronize()
    array = fa.asarray(tensor)
    assert not array.frozen and "on cuda:0" in repr(array)
    for count in (1, 2):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.add_(1)
            same_bits(array, np.full(6, count, np.float32))


def test_a_snapshot_returns_at_once_with_the_values_of_the_callers_stream(gpu):
    tensor = gpu.put(torch.zeros(6, 4))
    fa.asarray(tensor.add_(0)).snapshot().wait()  # loading a kernel waits for the device
    with torch.cuda.stream(torch.cuda.Stream()), gpu.busy():
        tensor.add_(1)
        snapshot = fa.asarray(tensor).snapshot()
        tensor.add_(1)
        view = snapshot[1:].T
        assert snapshot.frozen and not snapshot.done() and not view.done()
        assert "pending" in repr(snapshot)
    same_bits(view, np.ones((4, 5), np.float32))
    same_bits(snapshot, np.ones((6, 4), np.float32))


def test_later_steps_do_not_reach_the_file_of_a_background_save(gpu, small_blocks, tmp_path):
    state = {"w": gpu.put(tensor_of(ramp(50, 20))), "step": torch.zeros(())}
    state["tied"] = state["w"].detach()
    with gpu.busy():
        saves = []
        for step in range(2):
            saves.append(fa.save_async(state, tmp_path / f"{step}.safetensors"))
            state["w"].add_(1)
            state["step"].add_(1)
    for step, save in enumerate(saves):
        save.result(PATIENCE)
        saved = fa.load(tmp_path / f"{step}.safetensors")
        same_bits(saved["w"], ramp(50, 20) + step)
        same_bits(saved["tied"], saved["w"])
        assert saved["step"].item() == step


LAYOUTS = {
    "plain": lambda x: x,
    "permuted": lambda x: x.swapaxes(0, 2).swapaxes(0, 1),
    "with gaps": lambda x: x[1:, ::2, 1:-1],
    "permuted, with gaps": lambda x: x[:, 1:, ::3].swapaxes(0, 2),
    "one value": lambda x: x[1, 2, 3, ...],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@each_layout
def test_host_staging_takes_no_memory_on_the_device(gpu, small_blocks, layout, tmp_path):
    tensor = gpu.put(tensor_of(ramp(5, 8, 12))).add_(1)
    state = {"x": layout(tensor), "expanded": tensor[0, :, :1].expand(8, 20), "none": tensor[:0]}
    before = gpu.allocations()
    saved = fa.save_async(state, tmp_path, staging="host")
    tensor.add_(1)
    saved.result(PATIENCE)
    assert gpu.allocations() == before
    same_bits(fa.load(tmp_path)["x"], layout(ramp(5, 8, 12)) + 1)
    same_bits(fa.load(tmp_path)["expanded"], ramp(8, 1).repeat(20, 1) * 12 + 1)


@each_layout
def test_any_layout_is_read_and_filled_when_the_device_is_full(gpu, small_blocks, layout):
    values = ramp(5, 8, 12)
    tensor = gpu.put(tensor_of(values.copy()))
    with gpu.full():
        same_bits(fa.asarray(layout(tensor)), layout(values))
        same_bits(fa.asarray(layout(tensor)).snapshot(), layout(values))
        layout(values)[...] *= -1
        fa.to_torch(layout(values), out=layout(tensor))
    holds(tensor, values)


def test_a_copy_on_the_gpu_waits_for_its_source_and_for_itself(gpu):
    tensor = gpu.put(torch.zeros(6))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.delay()
        tensor.add_(1)
    copy = fa.to_torch(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        holds(copy, np.ones(6, np.float32))


def test_a_tensor_that_is_freed_does_not_corrupt_its_snapshot(gpu):
    tensor = gpu.put(torch.ones(6))
    fa.asarray(tensor).snapshot().wait()
    own = torch.cuda.current_stream()
    with torch.cuda.stream(torch.cuda.Stream()), gpu.busy():
        snapshot = fa.asarray(tensor).snapshot()
        with torch.cuda.stream(own):
            gpu.reuse(tensor)
    same_bits(snapshot, np.ones(6, np.float32))


def test_our_streams_are_few_and_are_not_shared_with_other_code(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "stream", selected := mock.Mock(wraps=torch.cuda.stream))
    for _ in range(40):
        same_bits(fa.asarray(fa.to_torch(ramp(3), device="cuda")), ramp(3))
    ours = {call.args[0].cuda_stream for call in selected.call_args_list}
    assert 0 < len(ours) <= 16
    assert not ours & {torch.cuda.Stream().cuda_stream for _ in range(32)}


def test_a_background_save_does_not_break_a_capture(gpu, tmp_path):
    tensor, capturing = gpu.put(torch.ones(6)), threading.Event()
    gate, writer = fa.promise(ramp(1))
    saved = fa.save_async({"x": tensor, "gate": gate}, tmp_path)
    finisher = threading.Thread(target=lambda: capturing.wait(PATIENCE) and writer.finish())
    finisher.start()
    with gpu.capturing():
        tensor.add_(1)
        capturing.set()
        saved.result(PATIENCE)
    same_bits(fa.load(tmp_path)["x"], np.ones(6, np.float32))


def test_copies_are_refused_inside_a_capture_which_goes_on(gpu, tmp_path):
    tensor = gpu.put(torch.ones(6))
    array = fa.asarray(tensor)
    with gpu.capturing():
        tensor.add_(1)
        for call in (
            array.snapshot,
            array.data,
            lambda: fa.to_torch(array),
            lambda: fa.to_torch(ramp(6), out=tensor),
            lambda: fa.save_async({"x": tensor}, tmp_path),
        ):
            with pytest.raises(RuntimeError, match="graph is being captured"):
                call()


@pytest.mark.parametrize("call", ["save", "npz", "digest", "compare", "data", "to_torch"])
def test_a_call_waits_for_the_device_once_and_not_for_each_block(
    gpu, small_blocks, monkeypatch, tmp_path, call
):
    state = {str(i): gpu.put(tensor_of(ramp(40, 64))) for i in range(20)}
    monkeypatch.setattr(torch.cuda, "synchronize", waits := mock.Mock(wraps=torch.cuda.synchronize))
    {
        "save": lambda: fa.save(state, tmp_path),
        "npz": lambda: fa.save({"x": state["0"]}, tmp_path / "x.npz"),
        "digest": lambda: fa.digest(state),
        "compare": lambda: fa.compare(state, {name: ramp(40, 64) for name in state}),
        "data": lambda: fa.asarray(state["0"]).data(),
        "to_torch": lambda: fa.to_torch(state),
    }[call]()
    assert 1 <= waits.call_count <= CORES  # threads that start together each wait


def test_what_a_function_writes_during_a_call_is_waited_for(gpu):
    tensor = gpu.put(torch.zeros(4))
    array = fa.asarray(tensor)

    def produce(_):
        before = array.data()
        tensor.add_(1)
        return array.data() - before

    same_bits(fa.from_chunks(produce, (4,)), np.ones(4, np.float32))


def test_a_snapshot_goes_to_the_host_when_the_device_is_full(gpu):
    tensor = gpu.put(torch.zeros(6 << 20)).add_(1)
    with gpu.full():
        snapshot = fa.asarray(tensor).snapshot()
    tensor.add_(1)
    assert isinstance(snapshot, fa.FloatBuffer)
    same_bits(snapshot, np.ones(6 << 20, np.float32))


def test_views_of_a_tensor_on_the_gpu_agree_with_numpy(gpu, small_blocks):
    rng = np.random.default_rng(0)
    start = random_bits("bfloat16", (4, 6, 10))
    tensor = gpu.put(tensor_of(start))
    for _ in range(60):
        x, values = fa.asarray(tensor), start
        for _ in range(rng.integers(1, 4)):
            view = random_view(rng, values.shape)
            x, values = view(x), view(values)
        same_bits(x, values)
        same_bits(x.snapshot(), values)
        holds(fa.to_torch(x, device="cuda"), values)


def test_lazy_work_on_a_borrowed_tensor_takes_a_snapshot(gpu):
    tensor = gpu.put(tensor_of(ramp(3, 4)))
    x = fa.asarray(tensor)
    results = [fa.blockwise(np.negative, x), -x, fa.submit(np.negative, x, returns=x)]
    tensor.add_(1)
    for result in results:
        same_bits(result, -ramp(3, 4))


def test_a_tensor_stays_on_its_device_unless_told_otherwise(gpu):
    tensor = gpu.put(tensor_of(ramp(3, 4)))
    array = fa.asarray(tensor)
    copy, alias = fa.to_torch(array.T), fa.to_torch(array.T, copy=False)
    on_host, taken = fa.to_torch(array, device="cpu"), fa.to_torch(array.snapshot(), copy=False)
    tensor.add_(1)
    assert copy.is_cuda and alias.is_cuda and taken.is_cuda and on_host.is_cpu
    holds(copy, ramp(3, 4).T)
    holds(alias, ramp(3, 4).T + 1)
    holds(on_host, ramp(3, 4))
    holds(taken, ramp(3, 4))
    for x, device in [(array, "cpu"), (ramp(2), "cuda")]:
        with pytest.raises(fa.ShapeError, match="not on"):
            fa.to_torch(x, device=device, copy=False)


def test_a_tensor_whose_storage_was_freed_is_refused_and_not_read(gpu):
    tensor = gpu.put(torch.zeros(9))
    array = fa.asarray(tensor)
    tensor.untyped_storage().resize_(0)
    for use in (array.data, array.snapshot, lambda: fa.to_torch(array)):
        with pytest.raises(fa.DTypeError, match="storage was freed"):
            use()


@pytest.mark.slow
def test_the_values_reach_other_processes_without_the_gpu(gpu, tmp_path):
    values = random_bits("bfloat16")
    array = fa.asarray(gpu.put(tensor_of(values)))
    same_bits(pickle.loads(pickle.dumps(array)), values)
    same_bits(array.materialize(), values)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fa.save_async({"x": array}, tmp_path, executor=pool).result(PATIENCE)
        assert not pool.submit(eval, "'torch' in __import__('sys').modules").result()
    same_bits(fa.load(tmp_path)["x"], values)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there_says_so():
    with pytest.raises(RuntimeError, match="finds no GPU"):
        fa.to_torch(ramp(2), device="cuda")


@needs_gpu
def test_the_gpu_memory_of_another_library_is_borrowed_through_dlpack():
    tensor = torch.arange(4.0, device="cuda")

    class Other:
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    assert fa.to_torch(Other(), copy=False).data_ptr() == tensor.data_ptr()
