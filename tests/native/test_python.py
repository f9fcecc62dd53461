"""Arrays cross between Python and real extension modules in C++ and C."""

import asyncio
import ctypes
import gc
import shutil
import subprocess
import threading
import traceback
import weakref
from concurrent.futures import CancelledError, ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from examples.native import run as example
from float_array.base.dtypes import DTYPES, as_dtype
from float_array.sources.foreign import native
from tests.native import compiler
from tests.native.conftest import FLAGS
from tests.native.test_bridge import VALUES, Producer, pending
from tests.support import (
    PATIENCE,
    eventually,
    file_tensor,
    random_view,
    run_python,
    same_bits,
)

pytestmark = pytest.mark.slow


def run_with_probe(probe, code):
    imports = f"sys.path.append({str(Path(probe.__file__).parent)!r}); import probe, os, threading"
    return run_python(f"{imports}\nif True:\n{code}")


def test_the_tests_of_the_cpp_header_pass(built):
    program = compiler.build_header_tests(built, *FLAGS)
    done = subprocess.run([program], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and "All passed." in done.stdout, done.stdout + done.stderr


def test_the_view_has_the_layout_of_a_real_dlpack_header_and_does_not_clash_with_it(tmp_path):
    header = Path(find_spec("torch").origin).parent / "include/ATen/dlpack.h"
    fields = ("data", "device", "ndim", "dtype", "shape", "strides", "byte_offset")
    same = [f"offsetof(fa_view, {x}) == offsetof(DLTensor, {x})" for x in fields]
    codes = ("CPU", "Int", "UInt", "Float", "Bfloat", "Complex", "Bool")
    same += [f"(int)FA_{code.upper()} == (int)kDL{code}" for code in codes]
    lines = [f'#include "{header}"', "#include <float_array/abi.h>"]
    lines += [f'_Static_assert({claim}, "");' for claim in same]
    (tmp_path / "both.c").write_text("\n".join(lines))
    compiler.run_compiler(tmp_path / "both.o", "-c", tmp_path / "both.c", language="c")


@pytest.mark.parametrize("name", [name for name, row in DTYPES.items() if row.bits >= 8])
def test_every_dtype_crosses_both_ways_bit_for_bit(probe, name):
    values = np.arange(6).astype(as_dtype(name)).reshape(2, 3)
    for _ in range(2):  # the second time takes the fast paths
        x = fa.FloatBuffer(values)
        assert probe.describe(x) == f"{name}(2, 3)"
        same_bits(probe.copy(x), values)
        same_bits(probe.copy(x.T), values.T)


def test_random_views_of_every_kind_of_array_have_numpys_values(probe, tmp_path):
    rng = np.random.default_rng(0)
    stored = [file_tensor(tmp_path / f"{n}.safetensors", VALUES, misalign=n) for n in (0, 1)]
    for _ in range(60):
        later, finish = pending()
        lazy = fa.from_chunks(VALUES.__getitem__, VALUES.shape)
        view = random_view(rng, VALUES.shape)
        expected = view(VALUES)
        arrays = [view(x) for x in (VALUES, fa.FloatBuffer(VALUES), later, lazy, *stored)]
        results = [f(x) for x in arrays for f in (probe.follow, probe.deferred)]
        rows = [probe.row(x, -1) for x in arrays if x.ndim and len(x)]
        finish()
        for result in (*results, *map(probe.copy, arrays)):
            same_bits(result, expected)
        for row in rows:
            same_bits(row, expected[-1])


def test_unusual_layouts_cross(probe):
    records = np.zeros(3, [("z", "c8"), ("gap", "f4")])
    records["z"] = [1j, 2, 3]
    wide = np.broadcast_to(VALUES[0, 0], (3, 5))
    for values in (records["z"], wide, VALUES[:0], VALUES[0, 0, 0, ...], np.ones((1,) * 64)):
        same_bits(probe.copy(fa.ExternalFloatArray(values, frozen=True)), values)
    same_bits(probe.copy(VALUES.astype(">f4")), VALUES)


def test_torch_tensors_go_in(probe):
    import torch

    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    assert torch.equal(fa.to_torch(probe.copy(tensor)), tensor)
    assert torch.equal(fa.to_torch(Producer(probe.copy(tensor).__float_array__())), tensor)


def test_a_frozen_array_is_not_copied_and_comes_back_as_itself(probe, tmp_path):
    for x in (fa.FloatBuffer(VALUES), file_tensor(tmp_path / "x.safetensors", VALUES)):
        assert probe.address(x) == x.data().ctypes.data
        assert probe.same(x) is x and probe.same_list([x])[0] is x


def test_a_misaligned_tensor_is_read_once_into_aligned_memory(probe, tmp_path):
    x = file_tensor(tmp_path / "x.safetensors", VALUES, misalign=1)
    assert probe.address(x) == probe.address(x) == x.data().ctypes.data
    assert probe.address(x) % 4 == 0


def test_cpp_sees_the_values_that_a_borrowed_array_had_at_the_call(probe):
    values = VALUES.copy()
    holders = [probe.Holder(x) for x in (values, fa.asarray(values), fa.asarray(values)[:])]
    weights = probe.same_map({"a": values, "tied": values})
    values[...] = -1
    for x in (*[holder.get() for holder in holders], weights["a"]):
        assert x.frozen
        same_bits(x, VALUES)
    assert isinstance(weights, fa.WeightMap)
    assert np.shares_memory(weights["a"].data(), weights["tied"].data())


def test_an_op_does_not_overwrite_a_donated_array_that_cpp_holds(probe):
    x = fa.FloatBuffer(VALUES)
    holder = probe.Holder(x)
    same_bits(fa.ops.add(x, 1, allow_inplace=[True, False]), VALUES + 1)
    same_bits(holder.get(), VALUES)
    with pytest.raises(fa.DonatedError):
        probe.same(x)


def test_a_lazy_array_is_not_read_until_cpp_asks(probe):
    reads = []
    x = fa.from_chunks(lambda region: reads.append(region) or VALUES[region], VALUES.shape)
    holder = probe.Holder(x)
    assert probe.describe(x) == "float32(4, 6, 5)" and holder.get() is x and not reads
    assert probe.outcome_on_thread(x) == "ready" and reads


def test_a_pending_array_becomes_ready_in_cpp_and_calls_back(probe):
    (x, finish), before = pending(), probe.callbacks()
    probe.count_when_ready(x)
    assert not probe.ready(x) and not probe.wait_for(x, 0.001) and probe.callbacks() == before
    finish()
    assert probe.ready(x) and probe.callbacks() == before + 1


def test_waiting_in_cpp_releases_the_gil_and_the_workers_slot(probe):
    x, finish = pending(VALUES + 1)
    inputs = [x, probe.follow(x)] * 20
    readers = [fa.submit(lambda y=y: probe.first(y)) for y in inputs]
    fa.submit(finish).result(PATIENCE)  # queued behind more blocked readers than there are slots
    assert {reader.result(PATIENCE) for reader in readers} == {1}


def test_a_cpp_promise_wakes_every_kind_of_reader_and_needs_no_thread_until_then(probe):
    promises = [probe.Promise([2]) for _ in range(200)]
    threads = len(list(Path("/proc/self/task").iterdir()))
    arrays = [promise.array() for promise in promises]
    sums = [x + 1 for x in arrays]
    assert len(list(Path("/proc/self/task").iterdir())) <= threads
    with pytest.raises(TimeoutError):
        arrays[0].data(timeout=0.001)

    async def read():
        asyncio.get_running_loop().call_soon(lambda: [promise.finish(2) for promise in promises])
        return await arrays[1]

    with ThreadPoolExecutor(1) as threads:
        blocked, future = threads.submit(arrays[0].data), arrays[2].future
        assert asyncio.run(read())[0].item() == blocked.result(PATIENCE)[0] == 2
    assert future.result(PATIENCE)[0].item() == 2
    assert all(x.data(timeout=PATIENCE).tolist() == [3, 1] for x in sums)
    with pytest.raises(ValueError, match="WRITEABLE"):
        arrays[0].data().flags.writeable = True


def test_a_python_error_keeps_its_message_in_cpp_and_its_identity_back_in_python(probe):
    x, writer = fa.promise(VALUES)
    writer.fail(error := KeyError("no café"))
    assert probe.outcome(x) == probe.outcome_on_thread(x) == "2 'no café'"
    with pytest.raises(KeyError) as raised:
        probe.first(x)
    assert raised.value is error
    assert "division by zero" in probe.outcome_on_thread(fa.from_chunks(lambda _: 1 / 0, 3))


def test_a_cpp_error_keeps_its_message(probe, caplog):
    promise, other, unread = (probe.Promise([1]) for _ in range(3))
    x, y, z = promise.array(), other.array(), unread.array()
    promise.fail("no café")
    other.fail_with_bad_text()
    unread.fail("never read")
    for read in (x.data, (x + 1).data, lambda: probe.first(x)):
        with pytest.raises(RuntimeError, match=r"^no café$"):
            read()
    with pytest.raises(RuntimeError, match=r"caf\\xe9"):
        y.data()
    del z
    assert "never read" in caplog.text


def test_a_dropped_promise_fails_its_readers_in_the_other_language(probe):
    with pytest.raises(fa.PendingError, match="destroyed before finish"):
        probe.Promise([1]).array().data()
    assert probe.outcome(fa.promise(VALUES)[0]).startswith("4 The writer of this promise")


def test_cancellation_goes_both_ways(probe):
    promise = probe.Promise([1])
    x = promise.array()
    assert not promise.cancelled() and x.cancel() and promise.cancelled()
    promise.finish(1)
    with pytest.raises(CancelledError):
        x.data()
    for cancel in (probe.cancel, probe.cancel_on_thread):
        x, writer = fa.promise(VALUES)
        cancel(x)
        assert probe.outcome(x).startswith("3 ") and writer.cancelled


def test_a_producer_in_either_language_learns_that_its_array_was_dropped(probe):
    promise = probe.Promise([1])
    x = promise.array()[:1]
    assert not promise.cancelled()
    del x
    assert promise.cancelled()
    x, writer = fa.promise(VALUES)
    holder = probe.Holder(x)
    del x
    assert not writer.cancelled
    del holder
    assert writer.cancelled


def time_out_in_await(x):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(x, 0.001))


def time_out_in_a_map(x):
    with pytest.raises(TimeoutError):
        fa.WeightMap({"x": x}).data(timeout=0.001)


def cancel_a_group(x):
    with fa.TaskGroup() as group:
        x + 1
        fa.submit(np.copy, x, returns=x)
        group.cancel()


@pytest.mark.parametrize("give_up", [time_out_in_await, time_out_in_a_map, cancel_a_group])
def test_a_producer_learns_that_a_reader_gave_up_and_dropped_its_array(probe, give_up):
    promise = probe.Promise([1])
    give_up(promise.array())
    eventually(lambda: (gc.collect(), promise.cancelled())[1])
    promise.finish(1)
    x, writer = fa.promise(VALUES)
    give_up(probe.row(x, 0))
    del x
    eventually(lambda: (gc.collect(), writer.cancelled)[1])


def test_a_callback_runs_although_its_array_was_dropped_and_another_reader_gave_up(probe):
    promise, called = probe.Promise([1]), threading.Event()
    x = promise.array()
    time_out_in_a_map(x)
    (x + 1).future.add_done_callback(lambda _: called.set())
    time_out_in_a_map(x)
    del x
    gc.collect()
    assert not promise.cancelled()
    promise.finish(1)
    assert called.wait(PATIENCE)


def test_reading_a_failed_array_again_does_not_lengthen_its_traceback(probe):
    x, writer = fa.promise(VALUES)
    writer.fail(KeyError())
    holder, lengths = probe.Holder(x), set()
    for _ in range(3):
        with pytest.raises(KeyError) as raised:
            holder.first()
        lengths.add(len(traceback.extract_tb(raised.value.__traceback__)))
    assert len(lengths) == 1


def test_an_error_has_its_class_before_any_array_has_crossed(probe):
    code = """
    try:
        probe.wrap([4])
    except fa.ShapeError:
        print("ShapeError")
    """
    assert run_with_probe(probe, code).stdout == "ShapeError\n"


def test_memory_is_released_once_after_its_last_user_on_either_side(probe):
    before = probe.releases()
    x = probe.borrow()
    view, holder = x.data()[1:], probe.Holder(x)
    del x, view
    assert probe.releases() == before
    holder.release_on_thread()  # joins the thread with the GIL held
    eventually(lambda: probe.releases() == before + 1)

    released = threading.Event()
    holder = probe.Holder(fa.ExternalFloatArray(VALUES, frozen=True, release=released.set))
    assert not released.is_set()
    holder.release_on_thread()
    assert released.wait(PATIENCE)


def test_crossing_leaks_no_array(probe):
    (later, finish), lazy = pending(), fa.from_chunks(VALUES.__getitem__, VALUES.shape)
    arrays = [fa.FloatBuffer(VALUES), later, lazy]
    results = [probe.follow(x) + 1 for x in arrays]
    finish()
    assert all(result.data()[0, 0, 0] == 1 for result in results)
    references = [weakref.ref(x._fa_source) for x in arrays]
    del later, finish, lazy, arrays, results
    eventually(lambda: (gc.collect(), not any(reference() for reference in references))[1])


def test_wrong_arguments_are_clear_errors(probe):
    assert [probe.kind(x) for x in (VALUES, {"a": VALUES}, "a")] == ["array", "map", "text"]
    for call, error, words in [
        (lambda: probe.first(np.ones(1)), fa.DTypeError, "dtype float64, but float32 is needed"),
        (lambda: probe.wrap([4]), fa.ShapeError, r"6 values do not fit shape \(4,\)"),
        (lambda: probe.row(VALUES, 4), IndexError, "Index 4 is out of range"),
        (lambda: probe.same(None), TypeError, "incompatible"),
        (lambda: probe.same(np.ones(1, np.longdouble)), fa.DTypeError, "DLPack lacks"),
        (lambda: probe.same(fa.ops.variable(VALUES)), fa.DTypeError, "requires a gradient"),
        (lambda: probe.same_map({"w": "text"}), fa.DTypeError, '"w"'),
        (lambda: probe.same(Producer(3)), fa.DTypeError, "must return a capsule"),
        (lambda: probe.wrap([6] + [1] * 64), fa.ShapeError, "not 65"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_table_of_a_newer_version_is_refused_before_any_call(probe):
    tensor, name = native._Tensor(ctypes.pointer(ctypes.c_uint32(2))), b"float_array.tensor"
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(tensor), name, None)
    for consume in (fa.asarray, probe.same):
        with pytest.raises(fa.DTypeError, match=r"version 2 .* Upgrade float-array"):
            consume(Producer(capsule))


def test_a_producer_in_plain_c_is_accepted_wherever_arrays_are(built, probe, tmp_path):
    ramp = compiler.load(compiler.build_ramp(built, *FLAGS))
    expected, x = np.arange(1000, dtype=np.float32), Producer(ramp.start(1000, 1))
    fa.save({"x": x}, tmp_path / "x.safetensors")
    with ProcessPoolExecutor(1, get_context("spawn")) as processes:
        remote = fa.submit(np.copy, x, returns=expected, executor=processes).data()
    for result in (
        fa.asarray(x),
        fa.FloatBuffer(x),
        fa.ops.add(x, 0),
        fa.FloatScalar(0) + x,
        fa.chunked(x),
        fa.concatenate([x]),
        fa.WeightMap.from_nested({"a": {"b": x}})["a.b"],
        fa.load(tmp_path / "x.safetensors")["x"],
        fa.submit(np.copy, x, returns=expected),
        fa.submit(lambda: x, returns=expected),
        fa.to_shared_memory(x),
        fa.asarray([x])[0],
        remote,
        probe.copy(x),
    ):
        same_bits(result, expected)


def test_the_example_backend_matches_numpy_and_copies_no_weights(probe, tmp_path):
    example.check_backend(probe.Mlp, tmp_path)


def test_the_example_backend_takes_numpys_step_and_survives_a_failed_batch(probe):
    rng = np.random.default_rng(0)
    w, b, x, y = (rng.standard_normal(s, np.float32) for s in [(2, 3), 2, (5, 3), (5, 2)])
    model = probe.Mlp({"0.weight": w, "0.bias": b})
    model.set_learning_rate(0.5)
    bad, writer = fa.promise(x)
    failed = model.train({"input": bad, "labels": y})["loss"]
    model.export_weights().cancel()
    loss, weights = model.train({"input": x, "labels": y})["loss"], model.export_weights()
    del model
    writer.fail(OSError("bad batch"))
    with pytest.raises(RuntimeError, match="bad batch"):
        failed.data()
    error = x @ w.T + b - y
    np.testing.assert_allclose(loss.data(), (error**2).mean(1), rtol=1e-5)
    np.testing.assert_allclose(weights["0.weight"].data(), w - error.T @ x / 10, atol=1e-5)


def test_ctrl_c_interrupts_every_kind_of_wait_and_leaves_the_array_pending(probe):
    code = """
    import signal
    (ours, writer), promise = fa.promise(fa.Spec(1)), probe.Promise([1])
    theirs = promise.array()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for read in (probe.first, probe.first_without_gil, fa.DeferredFloatArray.data):
        for x in (ours, theirs):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                read(x)
            except KeyboardInterrupt:
                print("interrupted")
    writer.finish(), promise.finish(2)
    print(probe.first(ours), probe.first(theirs))
    """
    assert run_with_probe(probe, code).stdout == "interrupted\n" * 6 + "0.0 2.0\n"


def test_blocking_on_the_running_event_loop_is_an_error_and_not_a_hang(probe):
    async def main():
        x = fa.DeferredFloatArray(asyncio.get_running_loop().create_future(), 1)
        with pytest.raises(fa.PendingError, match="await"):
            probe.first(x)
        x.cancel()

    asyncio.run(main())


def test_threads_may_wait_resolve_and_release_while_the_interpreter_exits(probe):
    code = """
    import builtins
    never, builtins.writer = fa.promise(fa.Spec(1))
    probe.read_until_after_exit(never)
    builtins.promise = promise = probe.Promise([1])
    for x in (never, promise.array()):
        threading.Thread(target=probe.outcome, args=(x,), daemon=True).start()
    for make in (np.ones, lambda n: fa.from_chunks(lambda _: np.ones(1, "f"), n)):
        sums = [x + 1 for x in probe.churn([make(1) for _ in range(1000)])]
    sums[-1].wait()
    """
    for _ in range(3):
        assert "4 Python exited before" in run_with_probe(probe, code).stdout


def test_a_forked_child_fails_what_was_pending_and_can_use_the_rest(probe):
    if "-fsanitize=thread" in FLAGS:
        pytest.skip("the thread sanitizer allows no new thread after a fork")
    code = """
    (ours, writer), promise = fa.promise(fa.Spec(1)), probe.Promise([1])
    theirs, before = promise.array(), probe.callbacks()
    lazy = fa.from_chunks(lambda _: np.ones(1, "f"), 1)
    row = probe.row(ours, 0)
    probe.count_when_ready(ours)
    if os.fork() == 0:
        for x in (ours, theirs, row):
            assert "forked" in probe.outcome_on_thread(x)
        assert probe.outcome_on_thread(lazy) == "ready" and probe.callbacks() == before
        other = probe.Promise([1])
        total = other.array() + 1
        other.finish(1)
        os._exit(int(total.item()))
    status = os.waitstatus_to_exitcode(os.wait()[1])
    writer.finish(), promise.finish(3)
    print(status, probe.first(row), theirs.item())
    """
    assert run_with_probe(probe, code).stdout == "2 0.0 3.0\n"


def test_without_the_compiled_bridge_only_this_feature_fails_and_says_why(probe, tmp_path):
    ignore = shutil.ignore_patterns("*.so", "*.dll")
    shutil.copytree(Path(fa.__file__).parent, tmp_path / "float_array", ignore=ignore)
    code = f"""
    sys.path.append({str(Path(probe.__file__).parent)!r})
    import probe
    assert (fa.FloatScalar(1) + 1).item() == 2 and fa.get_include().startswith(sys.argv[1])
    try:
        probe.same(np.ones(1))
    except ImportError as error:
        print(error)
    """
    assert "needs the compiled part" in run_python(code, tmp_path, cwd=tmp_path).stdout
