import asyncio
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest

import float_array as fa
from float_array._runtime.cell import Cell
from tests.checkpoints.samples import version
from tests.platforms import posix_only
from tests.support import PATIENCE, run_python, same_bits, same_weights


@pytest.fixture
def held():
    """Make weights whose save blocks until the test calls their `release`."""
    releases = []

    def make(number):
        future = Future()
        releases.append(lambda: future.done() or future.set_result(np.float32(number)))
        return {"n": fa.DeferredFloatArray(future, ())}, releases[-1]

    yield make
    for release in releases:
        release()


@pytest.fixture
def blocked(monkeypatch):
    """An event that is set when the thread called "caller" starts to wait."""
    event, block = threading.Event(), Cell.block

    def noting(cell, timeout=None):
        if threading.current_thread().name == "caller":
            event.set()
        block(cell, timeout)

    monkeypatch.setattr(Cell, "block", noting)
    return event


@pytest.mark.parametrize("staging", ["device", "host"])
def test_it_returns_at_once_with_a_snapshot(staging, held, tmp_path):
    weights, release = held(1)
    live, notes = np.ones(3), {"step": "1"}
    weights |= {"live": live, "lazy": fa.chunked(live, frozen=False)}
    saved = fa.save_async(weights, tmp_path, metadata=notes, staging=staging)
    live[:], notes["step"], weights["late"] = 2, "2", live
    assert not saved.done()
    release()
    assert saved.result(PATIENCE) is None
    same_weights(fa.load(tmp_path), {"n": np.float32(1), "live": np.ones(3), "lazy": np.ones(3)})
    assert fa.load(tmp_path).metadata["step"] == "1"


def test_it_can_be_awaited_or_waited_on_as_any_future(tmp_path):
    async def main():
        await fa.save_async(version(1), tmp_path / "a.npz")

    asyncio.run(main())
    assert not wait([fa.save_async(version(1), tmp_path / "b")], PATIENCE).not_done
    same_weights(fa.load(tmp_path / "a.npz"), fa.load(tmp_path / "b"))


@posix_only("creates symlinks")
def test_saves_to_one_path_commit_in_order_however_it_is_spelled(held, tmp_path):
    (tmp_path / "link").symlink_to("a")
    weights, release = held(1)
    first = fa.save_async(weights, tmp_path / "a", max_pending=9)
    second = fa.save_async({"n": np.float32(2)}, tmp_path / "link/model.safetensors", max_pending=9)
    fa.save_async(version(1), tmp_path / "elsewhere", max_pending=9).result(PATIENCE)
    assert not second.done()
    release()
    second.result(PATIENCE)
    assert first.done() and fa.load(tmp_path / "a")["n"].item() == 2


def test_a_plain_save_waits_for_earlier_saves_too(held, blocked, tmp_path):
    weights, release = held(1)
    fa.save_async(weights, tmp_path)
    caller = threading.Thread(target=fa.save, args=({"n": np.int8(2)}, tmp_path), name="caller")
    caller.start()
    assert blocked.wait(PATIENCE)
    release()
    caller.join(PATIENCE)
    assert fa.load(tmp_path)["n"].item() == 2


def test_a_caller_with_max_pending_saves_in_flight_waits_before_it_copies(held, blocked, tmp_path):
    (one, release), (two, _), live = held(1), held(2), np.zeros(1)
    fa.save_async(one, tmp_path / "1")
    fa.save_async(two, tmp_path / "2")
    caller = threading.Thread(
        target=lambda: fa.save_async({"x": live}, tmp_path / "3").result(), name="caller"
    )
    caller.start()
    assert blocked.wait(PATIENCE)
    live += 1
    release()
    caller.join(PATIENCE)
    same_bits(fa.load(tmp_path / "3")["x"], np.ones(1))


def test_a_failed_or_cancelled_save_frees_its_slot_and_keeps_the_order(held, tmp_path):
    (one, release), (two, _) = held(1), held(2)
    first = fa.save_async(one, tmp_path)
    assert fa.save_async(two, tmp_path).cancel()
    (future := Future()).set_exception(KeyError("lost"))
    with pytest.raises(KeyError, match="lost"):
        fa.save_async({"n": fa.DeferredFloatArray(future, ())}, tmp_path).result(PATIENCE)
    last = fa.save_async({"n": np.float32(4)}, tmp_path)
    assert not last.done()
    release()
    last.result(PATIENCE)
    assert first.done() and fa.load(tmp_path)["n"].item() == 4


def test_a_relative_path_means_what_it_did_at_the_call(held, tmp_path, monkeypatch):
    weights, release = held(1)
    monkeypatch.chdir(tmp_path)
    saved = fa.save_async(weights, "a")
    monkeypatch.chdir(tmp_path.parent)
    release()
    saved.result(PATIENCE)
    assert fa.load(tmp_path / "a")["n"].item() == 1


@pytest.mark.slow
def test_saves_finish_at_exit_and_a_failure_that_nobody_reads_is_logged(tmp_path):
    code = """
        import threading
        def late(_):
            threading.main_thread().join(0.2)
            return np.ones(2, np.float32)
        fa.save_async({"a": fa.from_chunks(late, (2,))}, sys.argv[1], max_pending=9)
        fa.save_async({"a": fa.from_chunks(lambda _: 1 / 0, (2,))}, sys.argv[1], max_pending=9)
        fa.save_async(dict.fromkeys("bc", np.ones(2)), sys.argv[1], max_shard_size=1, max_pending=9)
    """
    assert "ZeroDivisionError" in run_python(code, tmp_path).stderr
    assert list(fa.load(tmp_path)) == ["b", "c"]


@pytest.mark.slow
@posix_only("forks")
def test_a_forked_child_does_not_wait_for_its_parents_saves(tmp_path):
    code = """
        import os, signal
        pending, writer = fa.promise(fa.Spec(1))
        saved = fa.save_async({"a": pending}, sys.argv[1], max_pending=1)
        if not os.fork():
            signal.alarm(60)
            fa.save_async({"b": np.ones(1)}, sys.argv[1], max_pending=1).result()
            os._exit(0)
        assert os.wait()[1] == 0 and list(fa.load(sys.argv[1])) == ["b"]
        writer.finish()
    """
    run_python(code, tmp_path)
    assert list(fa.load(tmp_path)) == ["a"]


@pytest.mark.slow
def test_memory_holds_max_pending_copies_of_tied_weights_however_many_are_saved(tmp_path):
    code = """
        live = np.ones(16 << 20, np.uint8)
        before = peak_mib()
        saves = [fa.save_async({"a": live, "b": live}, sys.argv[1]) for _ in range(6)]
        saves[-1].result()
        assert peak_mib() - before < 3.5 * 16, peak_mib() - before
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize("options", [{"max_pending": 0}, {"staging": "disk"}])
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        fa.save_async(version(1), tmp_path, **options)
