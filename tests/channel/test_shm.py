import ctypes
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import float_array as fa
from float_array.errors import PendingError
from tests.channel.samples import check, check_newest, follow_to_the_end, publish, weights_of
from tests.support import PATIENCE, ROOT, run_python, same_bits

fork = multiprocessing.get_context("fork")
_kept = []


def segment_of(version):
    """Return the inode of the segment that holds a version."""
    address = version.weights["w"].data().ctypes.data
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            start, end = (int(bound, 16) for bound in fields[0].split("-"))
            if start <= address < end:
                assert "memfd" in fields[5]
                return fields[4]


def segments_used(channel, numbers):
    used = set()
    for number in numbers:
        publish(channel, number)
        used.add(segment_of(channel.get()))
    return used


def test_segments_are_reused_and_readers_share_them():
    channel = fa.Channel(keep=2)
    assert len(segments_used(channel, range(20))) == 3
    assert segment_of(channel.get()) == segment_of(channel.get())


def test_unpickling_in_the_publishers_process_returns_the_same_channel():
    channel = fa.Channel()
    assert pickle.loads(pickle.dumps(channel)) is channel


def test_tied_weights_are_stored_once():
    channel, values = fa.Channel(), np.ones(1000)
    channel.publish({"a": values, "b": values}).result()
    weights = channel.get().weights
    assert np.shares_memory(weights["a"].data(), weights["b"].data())


def hold(channel, pipe):
    version = channel.get()
    pipe.send(segment_of(version))
    pipe.recv()


def test_a_segment_is_held_by_another_process_until_it_is_killed():
    channel, (parent_end, child_end) = fa.Channel(keep=1), fork.Pipe()
    publish(channel, 0)
    reader = fork.Process(target=hold, args=(channel, child_end))
    reader.start()
    held = parent_end.recv()
    assert held not in segments_used(channel, range(1, 6))
    reader.kill()
    reader.join()
    assert held in segments_used(channel, range(6, 9))


def test_a_write_that_ignores_the_read_only_flag_reaches_no_later_version():
    channel = fa.Channel(keep=1)
    for number in range(6):
        publish(channel, number)
        version = channel.get()
        assert check(version) == number
        ctypes.memset(version.weights["w"].data().ctypes.data, 7, 8192)
        del version


@pytest.mark.slow
def test_a_torch_tensor_from_a_version_keeps_its_values():
    channel = fa.Channel(keep=1)
    publish(channel, 0)
    tensors = [fa.to_torch(channel.get().weights["w"], copy=copy) for copy in (True, False)]
    for number, _ in enumerate(list(tensors)):
        publish(channel, *range(1 + 4 * number, 5 + 4 * number))
        same_bits(tensors.pop(), weights_of(0)["w"])


@pytest.mark.slow
def test_publishing_leaves_a_torch_storage_free_to_be_resized():
    import torch

    tensor, channel = torch.ones(100), fa.Channel()
    channel.publish({"w": tensor}).result()
    tensor.untyped_storage().resize_(0)
    same_bits(channel.get().weights["w"], np.ones(100, np.float32))


def keep(weights):
    _kept.append(weights["w"])


def kept():
    return np.array(_kept.pop())


def test_what_a_worker_keeps_of_a_version_keeps_its_values():
    with ProcessPoolExecutor(1, fork) as pool:
        pool.submit(int).result()  # forked before child_end is a reader's lock to inherit
        channel = fa.Channel(keep=1)
        for send in (lambda w: fa.submit(keep, w, executor=pool), lambda w: pool.submit(keep, w)):
            (number,) = publish(channel, 0)
            send(channel.get().weights).result()
            publish(channel, *range(number + 1, number + 6))
            same_bits(pool.submit(kept).result(), weights_of(0)["w"])


def test_follow_ends_after_the_last_version_once_the_channel_is_closed():
    with ThreadPoolExecutor(1) as thread:
        with fa.Channel() as channel:
            seen = thread.submit(follow_to_the_end, channel)
            publish(channel, *range(30))
        assert seen.result()[-1] == 29 and sorted(set(seen.result())) == seen.result()
    assert follow_to_the_end(channel) == [29]
    with pytest.raises(KeyError, match="closed"):
        channel.get(30)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_channel_reaches_processes_of_every_start_method(method):
    channel = fa.Channel()
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        newest = fa.submit(check_newest, channel, executor=pool)
        publish(channel, 0)
        assert newest.result() == 0
        with pytest.raises(RuntimeError, match="Only the process that made"):
            pool.submit(publish, channel, 1).result()
        seen = pool.submit(follow_to_the_end, channel)
        publish(channel, *range(1, 50))
        channel.close()
        assert seen.result()[-1] == 49


PUBLISHER = """
import os, pickle, sys, time
import float_array as fa
from tests.channel.samples import publish

channel = fa.Channel()
publish(channel, 0)
if not os.fork():  # a surviving child must not hide the publisher's death
    os.read(int(sys.argv[1]), 1)
    os._exit(0)
print(pickle.dumps(channel).hex(), flush=True)
input()
publish(channel, 1, 2)
channel.close()
"""


@pytest.fixture
def publisher():
    gate, opener = os.pipe()
    command = [sys.executable, "-c", PUBLISHER, str(gate)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [gate]}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        yield process, bytes.fromhex(process.stdout.readline().decode())
        process.kill()
    os.close(gate)
    os.close(opener)


def test_a_follower_notices_the_publishers_death_and_keeps_what_it_holds(publisher):
    process, pickled = publisher
    versions = pickle.loads(pickled).follow(timeout=PATIENCE)
    first = next(versions)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(next, versions)
        process.kill()
        with pytest.raises(PendingError, match="has died"):
            waiting.result()
    assert check(first) == 0
    late = pickle.loads(pickled)  # this must not raise, or it would break a pool
    with pytest.raises(PendingError, match="has died"):
        late.get()


def test_a_slow_follower_gets_the_last_version_after_the_publisher_has_closed_and_exited(publisher):
    process, pickled = publisher
    channel = pickle.loads(pickled)
    process.stdin.write(b"\n")
    process.stdin.flush()
    assert process.wait(PATIENCE) == 0
    assert follow_to_the_end(channel) == [2]


@pytest.mark.slow
def test_more_versions_can_be_held_than_there_are_descriptors_and_all_are_freed():
    code = """
        import os, resource
        from tests.channel.samples import check, publish

        def resources():
            return len(os.listdir("/proc/self/fd")), open("/proc/self/maps").read().count("memfd")

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        before, channel, held = resources(), fa.Channel(), []
        for number in range(200):
            publish(channel, number)
            held.append(channel.get())
        assert list(map(check, held)) == list(range(200))
        channel.close()
        del channel, held
        from tests.support import eventually
        eventually(lambda: resources() == before)
    """
    run_python(code, cwd=ROOT)


def test_a_follower_that_keeps_reading_a_torn_manifest_waits_while_the_publisher_lives(monkeypatch):
    publish(channel := fa.Channel(), 0)
    pread, torn = os.pread, [True] * 50
    monkeypatch.setattr(time, "monotonic", partial(next, itertools.count(0, 60)))
    monkeypatch.setattr(os, "pread", lambda *a: pread(*a)[: -1 if torn and torn.pop() else None])
    assert channel.versions() == [0] and not torn
