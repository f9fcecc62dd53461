"""What every channel does, wherever its versions are stored."""

import asyncio
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.channel import follower
from tests.channel.samples import check, marked, publish, weights_of
from tests.platforms import posix_only
from tests.storage.toys import LockingBucket, register
from tests.support import PATIENCE, run_python, same_bits, same_weights, write_safetensors

KINDS = {
    "memory": lambda path: {},
    "folder": lambda path: {"place": path},
    "shards": lambda path: {"place": path, "max_shard_size": 1000},
    "deltas": lambda path: {"place": path, "deltas": True},
    "outside store": lambda path: {"place": "toy://bucket/run"},
    "outside store with deltas": lambda path: {"place": "toy://bucket/run", "deltas": True},
}


@pytest.fixture(params=marked(KINDS))
def options(request, tmp_path, monkeypatch):
    register(LockingBucket(), monkeypatch)
    return KINDS[request.param](str(tmp_path / "run"))


@pytest.fixture
def channel(options):
    with fa.Channel(**options) as channel:
        yield channel


def test_numbers_count_from_zero_and_the_newest_are_retained(channel, options):
    assert channel.versions() == []
    assert publish(channel, 0, 1, 2, 3) == [0, 1, 2, 3]
    assert channel.versions() == ([0, 1, 2, 3] if "deltas" in options else [2, 3])
    assert check(channel.get()) == 3 and check(channel.get(2)) == 2
    number, weights = channel.get()
    assert number == 3 and all(array.frozen for array in weights.values())
    assert not weights["w"].data().flags.writeable


def test_a_number_that_is_not_above_the_latest_is_refused_and_the_next_publish_works(channel):
    assert channel.publish(weights_of(10), version=np.int64(10)).result() == 10
    for number in (10, 3):
        with pytest.raises(ValueError, match=f"Version {number} must be greater"):
            channel.publish(weights_of(number), version=number)
    assert publish(channel, 11) == [11] and check(channel.get()) == 11
    with pytest.raises(KeyError, match="no version 5"):
        channel.get(5)


def test_get_waits_for_a_version_to_come_and_times_out(channel):
    for wanted in (None, 0):
        with pytest.raises(TimeoutError):
            channel.get(wanted, timeout=0.01)
    with ThreadPoolExecutor(1) as thread:
        later = thread.submit(channel.get, 1, timeout=PATIENCE)
        publish(channel, 0, 1)
        assert check(later.result()) == 1


def test_a_pin_keeps_its_version_until_another_takes_the_name(channel):
    def noise(seed):  # which a delta cannot compress
        return {"w": np.random.default_rng(seed).integers(1 << 62, size=500)}

    for number in range(6):
        channel.publish(noise(number), pin="best" if number == 1 else None).result()
    assert channel.versions() == [1, 4, 5] and channel.get("best").number == 1
    same_weights(channel.get("best").weights, noise(1))
    channel.publish(noise(6), pin="best").result()
    assert channel.versions() == [5, 6] and channel.get("best").number == 6
    for gone in (1, "worst"):
        with pytest.raises(KeyError):
            channel.get(gone)


def test_a_rollback_frees_the_newer_numbers_and_followers_go_back(options):
    channel = fa.Channel(**options, keep=None)
    publish(channel, 0, 1, 2)
    versions = channel.follow(timeout=PATIENCE)
    assert check(next(versions)) == 2
    channel.rollback(0)
    assert channel.versions() == [0] and check(next(versions)) == 0
    assert publish(channel, 10, 20) == [1, 2]
    same_weights(next(versions).weights, weights_of(20))


def test_after_a_rollback_a_follower_does_not_wait_for_a_fast_publisher_to_pause(
    channel, monkeypatch
):
    channel.publish(weights_of(0), pin="start")
    channel.publish(weights_of(9), version=9).result()
    versions, steps = channel.follow(), iter(range(1, 9))
    assert check(next(versions)) == 9
    channel.rollback(0)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: publish(channel, next(steps)))
    monkeypatch.setattr(follower, "time", clock)
    assert check(next(versions)) == 1


def test_a_task_group_waits_for_its_publishes(channel):
    late, writer = fa.promise(fa.Spec((), "int64"))
    writer.buffer[...] = 0
    with fa.TaskGroup():
        future = channel.publish({**weights_of(0), "number": late})
        threading.Timer(0.01, writer.finish).start()
    assert future.done()


def test_keep_none_keeps_all(options):
    channel = fa.Channel(**options, keep=None)
    assert publish(channel, *range(5)) == channel.versions()
    assert check(channel.get(0)) == 0


def test_the_publisher_may_change_its_tensors_as_soon_as_publish_returns(options):
    channel, live = fa.Channel(**options, keep=None), weights_of(0)
    for number in range(8):
        for name, values in weights_of(number).items():
            live[name][...] = values
        channel.publish(live)
        live["w"][...] = np.nan
    channel.close()
    assert [check(channel.get(number)) for number in range(8)] == list(range(8))


def test_versions_are_committed_in_call_order_and_a_third_call_waits(channel):
    late, writer = fa.promise(fa.Spec((), "int64"))
    first = channel.publish({**weights_of(0), "number": late})
    live = weights_of(1)
    second = channel.publish(live)
    live["w"][...] = 0
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(channel.publish, weights_of(2))
        with pytest.raises(TimeoutError):
            third.result(0.05)
        assert channel.versions() == [] and not second.done()
        writer.buffer[...] = 0
        writer.finish()
        assert [first.result(), second.result(), third.result().result()] == [0, 1, 2]
    assert check(channel.get(1)) == 1 and check(channel.get(2)) == 2


@pytest.mark.parametrize("live", [False, True])
def test_a_failed_publish_leaves_the_last_version_and_the_next_works(channel, live):
    publish(channel, 0, 1)
    bad = weights_of(7) if live else fa.WeightMap(weights_of(7)).snapshot()
    bad["x"] = fa.blockwise(lambda x: 1 // 0, fa.FloatBuffer([1.0]), dtype="float32")
    with pytest.raises(ZeroDivisionError):
        channel.publish(bad).result()
    assert check(channel.get()) == 1
    assert publish(channel, 2, 3) == [2, 3] and check(channel.get()) == 3


def test_a_cancelled_publish_holds_up_no_other(channel):
    publish(channel, 0)
    never, _writer = fa.promise(fa.Spec((3,)))
    assert channel.publish({**weights_of(9), "x": never}).cancel()
    assert publish(channel, 1) == [1] and check(channel.get()) == 1


def test_a_version_stays_valid_whatever_is_published_or_pruned(options):
    channel = fa.Channel(**options, keep=1)
    publish(channel, 0, 1)
    version, row = channel.get(), channel.get().weights["w"][0]
    for seed in range(5):
        noise = np.random.default_rng(seed).random((100, 200), np.float32)
        channel.publish({"w": noise, "number": np.array(seed)}).result()
    assert channel.versions() == [6] and check(version) == 1
    del version
    channel.publish({"w": noise + 1, "number": np.array(0)}).result()
    same_bits(row, weights_of(1)["w"][0])


def test_follow_gives_the_newest_and_skips_what_it_was_too_slow_for(channel):
    publish(channel, 0, 1)
    versions = channel.follow(timeout=0.01)
    assert check(next(versions)) == 1
    with pytest.raises(TimeoutError):
        next(versions)
    publish(channel, 2, 3, 4)
    assert check(next(versions)) == 4
    with pytest.raises(TimeoutError):
        next(channel.follow(after=4, timeout=0))
    assert check(next(channel.follow(after=3))) == 4


@pytest.mark.slow
def test_publish_can_be_awaited_and_follow_does_not_block_the_loop(channel):
    async def main():
        versions = aiter(channel.follow(timeout=PATIENCE))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(versions), 0.01)
        for number in range(3):
            waiting = asyncio.ensure_future(anext(versions))
            await asyncio.sleep(0)
            assert await channel.publish(weights_of(number)) == number
            assert check(await waiting) == number

    asyncio.run(main())


def test_names_shapes_dtypes_ties_and_plain_values_may_change(channel):
    big = weights_of(0)["w"]
    trees = [
        {"w": big, "tied": big, "step": 1, "b": [np.ones(3, ml_dtypes.bfloat16), "text"]},
        {"w": big, "tied": big.copy() * -0.0, "step": 2, "b": [np.ones(4, np.int8), None]},
        {"w": big, "empty": np.ones((0, 3)), "t": big[:3, :5].T, "flag": np.array(True)},
        {"w": big, "tied": big},
        {"step": 5},
    ]
    versions = channel.follow()
    for number, tree in enumerate(trees):
        channel.publish(tree, metadata={"loss": str(number)}).result()
        expected = fa.WeightMap.from_nested(tree)
        for _, weights in (next(versions), channel.get()):
            same_weights(weights, expected)
            assert weights.metadata["loss"] == str(number)
            assert weights.to_nested().get("step") == tree.get("step")


def test_packed_tensors_keep_their_bits(channel, tmp_path):
    header = {"x": {"dtype": "F4", "shape": [100, 100], "data_offsets": [0, 5000]}}
    for last in (b"\1", b"\2"):
        packed = fa.load(write_safetensors(tmp_path / "f4", header, bytes(4999) + last))
        channel.publish(packed).result()
        assert fa.digest(channel.get().weights) == fa.digest(packed)


def test_a_pickled_channel_follows(channel):
    copy = pickle.loads(pickle.dumps(channel))
    publish(channel, 0)
    assert check(copy.get()) == 0


def test_close_waits_for_publishes_and_refuses_more(channel):
    late, writer = fa.promise(fa.Spec((), "int64"))
    future = channel.publish({**weights_of(0), "number": late})
    writer.buffer[...] = 0
    threading.Timer(0.01, writer.finish).start()
    channel.close()
    assert future.done() and check(channel.get()) == 0
    with pytest.raises(ValueError, match="closed"):
        publish(channel, 1)


def test_bad_arguments_are_refused_at_the_call(channel, options):
    for keep in (0, -1, True):
        with pytest.raises(ValueError, match="keep"):
            fa.Channel(**options, keep=keep)
    for bad in ({"version": -1}, {"pin": ""}, {"pin": 3}):
        with pytest.raises(ValueError):
            channel.publish(weights_of(0), **bad)
    with pytest.raises(fa.DTypeError, match="Metadata"):
        channel.publish(weights_of(0), metadata={"step": 1})
    with pytest.raises(ValueError, match="in a folder or a bucket"):
        fa.Channel(deltas=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", marked(["memory", "deltas"]))
@posix_only("SIGALRM")
def test_ctrl_c_a_signal_handler_and_the_exit_leave_whole_versions(kind, tmp_path):
    code = """
        import os, random, signal
        channel = fa.Channel(**eval(sys.argv[1]))
        live, armed = np.zeros(1 << 19, np.float32), False

        def interrupt(number, frame):
            if random.random() < 0.3:
                channel.publish({"w": live}).result()
            elif armed:
                raise KeyboardInterrupt

        random.seed(0)
        signal.signal(signal.SIGALRM, interrupt)
        for step in range(60):
            live[[0, 1 << 18, -1]] = step
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + random.random() * 0.003)
                channel.publish({"w": live}).result()
                armed = False
            except KeyboardInterrupt:
                armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            channel.publish({"w": live}).result()
            assert np.array_equal(channel.get().weights["w"], live)
        channel.publish({"w": live}, version=1000)
    """
    run_python(code, KINDS[kind](str(tmp_path)))
    if kind != "memory":
        assert fa.Channel(tmp_path).get().number == 1000
