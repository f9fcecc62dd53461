"""Following a channel by its URL, through our own server and through static servers."""

import asyncio
import json
import multiprocessing
import pickle
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.channel.http import app, backend, client, download
from float_array.checkpoints.load import load_from
from tests.channel.http.servers import (
    MIB,
    Caching,
    Gate,
    Ranged,
    Relay,
    Static,
    large,
    retrying,
    static,
)
from tests.channel.samples import (
    any_channel,
    check,
    check_newest,
    in_memory,
    marked,
    publish,
    weights_of,
)
from tests.platforms import WINDOWS, posix_only
from tests.storage.toys import LockingBucket, register
from tests.support import (
    PATIENCE,
    eventually,
    run_python,
    same_bits,
    same_weights,
    write_safetensors,
)

# The publisher's options, and the static server that replaces ours, if any.
KINDS = {
    "memory": (lambda path: {}, None),
    "shards": (lambda path: {"place": path, "max_shard_size": 50_000}, None),
    "deltas": (lambda path: {"place": path, "deltas": True}, None),
    "bucket": (lambda path: {"place": "toy://bucket/run", "deltas": True}, None),
    "no ranges": (lambda path: {"place": path, "deltas": True}, Static),
    "cache": (lambda path: {"place": path}, Caching),
}
IN_FOLDERS = ["shards", "deltas", "no ranges"]


@pytest.fixture(params=marked(KINDS))
def pair(request, tmp_path, monkeypatch):
    """A publisher's channel that keeps three versions, and a channel that follows it by its URL."""
    register(LockingBucket(), monkeypatch)
    monkeypatch.setattr(LockingBucket, "poll_seconds", 0.01, raising=False)
    options, handler = KINDS[request.param]
    with fa.Channel(**options(tmp_path / "run"), keep=3) as channel:
        serving = static(tmp_path, handler) if handler else channel.serve()
        with serving as server, fa.Channel(server.url + ("/run" if handler else "")) as remote:
            yield channel, remote


@pytest.fixture
def served(tmp_path):
    with any_channel(tmp_path / "run") as channel, channel.serve() as server:
        yield channel, server


def test_get_finds_the_newest_version_a_number_and_a_pin(pair):
    channel, remote = pair
    assert remote.versions() == []
    with pytest.raises(TimeoutError, match="No version was published"):
        remote.get(timeout=0)
    publish(channel, 0, pin="best")
    publish(channel, 1, 2)
    channel.publish(weights_of(4), version=4).result()
    assert remote.versions() == channel.versions()
    assert [check(remote.get(wanted)) for wanted in (None, 2, "best")] == [4, 2, 0]
    assert all(x.frozen and not x.data().flags.writeable for x in remote.get().weights.values())
    for gone in (3, "worst"):
        with pytest.raises(KeyError):
            remote.get(gone)


def test_follow_skips_to_the_newest_version_and_notices_a_rollback(pair):
    channel, remote = pair
    versions = remote.follow(timeout=PATIENCE)
    publish(channel, 0, 1)
    assert check(next(versions)) == 1
    publish(channel, 2, 3)
    assert check(next(versions)) == 3
    channel.rollback(2)
    assert publish(channel, 30) == [3]  # the same number, with other values
    number, weights = next(versions)
    assert number == 3
    same_weights(weights, weights_of(30))


@pytest.mark.parametrize("pair", marked(["memory", "deltas", "no ranges"]), indirect=True)
def test_a_waiting_follower_gets_each_version_without_blocking_its_event_loop(pair):
    channel, remote = pair

    async def main():
        versions = aiter(remote.follow(timeout=PATIENCE, pending=True))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(versions), 0.01)
        for number in range(3):
            waiting = asyncio.ensure_future(anext(versions))
            await channel.publish(weights_of(number))
            version = await waiting
            await version.weights
            assert check(version) == number

    asyncio.run(main())


@pytest.mark.parametrize("pending", [False, True])
def test_random_weights_keep_their_bits_whatever_changes_between_versions(pair, pending, tmp_path):
    (channel, remote), rng = pair, np.random.default_rng(pending)
    header = {"x": {"dtype": "F4", "shape": [10, 10], "data_offsets": [0, 50]}}
    packed = fa.load(write_safetensors(tmp_path / "f4", header, rng.bytes(50)))["x"]
    versions, tree = remote.follow(timeout=PATIENCE, pending=pending), {}
    tree["big"] = rng.integers(255, size=int(1.3 * MIB), dtype=np.uint8)
    for number in range(4):
        for name in rng.choice(8, 3):
            dtype = rng.choice([np.float64, np.int8, ml_dtypes.bfloat16, np.bool_])
            shape = rng.integers(0, 20, rng.integers(3))
            tree[f"t.{name}"] = np.asarray(rng.normal(size=shape)).astype(dtype)
        tree["big"][rng.integers(MIB, size=50)] = number
        tree["tied"] = tree["big"] if number % 2 else tree["big"].copy()
        expected = fa.WeightMap.from_nested({**tree, "step": number, "packed": packed})
        channel.publish(expected, metadata={"loss": "ä"}).result()
        weights = next(versions).weights
        assert fa.digest(weights) == fa.digest(expected) and weights.metadata["loss"] == "ä"
        assert weights.to_nested()["step"] == number
        same_bits(weights["big"], tree["big"])


@pytest.mark.parametrize("pair", IN_FOLDERS, indirect=True)
def test_a_version_has_its_config_and_its_side_files_can_be_read(pair, tmp_path):
    channel, remote = pair
    fa.save(weights_of(0), tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"model_type": "toy"}')
    name = "my ä#%41.txt" if WINDOWS else "my ä#?%41.txt"
    (tmp_path / "model" / name).write_text("hello")
    versions = remote.follow(timeout=PATIENCE)
    for number in range(2):
        publish(channel, number, side_files_from=tmp_path / "model")
        assert next(versions).weights.config["model_type"] == "toy"
    assert remote._backend.run.folder(1).child(name).read() == b"hello"


def test_a_follower_that_keeps_up_receives_only_the_deltas(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.02, 2 * MIB).astype(ml_dtypes.bfloat16)
    channel = fa.Channel(tmp_path, deltas=True)
    with channel.serve() as server, Relay(server) as relay:
        versions, counts = fa.Channel(relay.url).follow(timeout=PATIENCE), []
        for _ in range(3):
            values.view(np.uint16)[rng.choice(values.size, values.size // 100, False)] += 1
            channel.publish({"w": values}).result()
            same_bits(next(versions).weights["w"], values)
            counts.append(relay.count - sum(counts))
    assert counts[0] > values.nbytes > 100 * max(counts[1:])


@pytest.mark.parametrize("pair", ["deltas", "no ranges"], indirect=True)
@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_after_a_lost_delta_a_follower_recovers_at_the_next_version(pair, harm, tmp_path):
    channel, remote = pair
    versions = remote.follow(timeout=PATIENCE)
    publish(channel, 0)
    assert check(next(versions)) == 0
    publish(channel, 1, 2)
    content = (delta := tmp_path / "run/1/model.delta").read_bytes()
    delta.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) * (harm == "flip"))
    if harm == "delete":
        delta.unlink()
    with pytest.raises(fa.FormatError, match=r"1/model\.delta"):
        next(versions)
    publish(channel, 3)
    assert check(next(versions)) == 3 == check(channel.get())


def test_pending_arrays_resolve_in_order_as_their_bytes_arrive(served):
    (channel, server), expected, gate = served, large(0, count=12), Gate(5 * MIB)
    channel.publish(expected).result()
    with Relay(server, gate) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setattr(download, "_CONNECTIONS", 1)
        weights = fa.Channel(relay.url).get(pending=True).weights
        assert [(x.shape, x.dtype) for x in weights.values()] == [((MIB // 8,), np.int64)] * 12
        same_bits(weights["layer.0"], expected["layer.0"])
        assert isinstance(weights["layer.11"], fa.DeferredFloatArray) and not weights.done()
        order = []
        for name, array in weights.items():
            array._fa_source.pending.subscribe(lambda _, name=name: order.append(name))
        gate.opened.set()
        same_weights(weights, expected)
    assert order[:11] == list(expected)[:11]


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=in_memory), {"place": "run", "deltas": True}]
)
def test_a_local_channel_accepts_pending_and_returns_ready_arrays(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(channel := fa.Channel(**options), 0, 1)
    for version in (channel.get(pending=True), next(channel.follow(pending=True))):
        assert version.weights.done() and check(version) == 1


@pytest.mark.parametrize("pending", [False, True])
def test_a_download_continues_after_cut_connections_and_a_flipped_bit(served, pending):
    (channel, server), faults = served, [MIB * 2.5, MIB * 4.5, MIB * 6.5]

    def harm(count, data):
        if not faults or count < faults[0] or len(data) < 1000:
            return data
        return None if faults.pop(0) != MIB * 4.5 else data[:-1] + bytes([data[-1] ^ 1])

    channel.publish(large(0)).result()
    with Relay(server, harm) as relay:
        same_weights(fa.Channel(relay.url).get(pending=pending).weights, large(0))
    assert not faults


@pytest.mark.parametrize("handler", [Static, Ranged])
def test_a_corrupt_tensor_is_never_returned_and_the_error_names_it(handler, tmp_path):
    fa.Channel(tmp_path).publish(large(0)).result()
    with open(tmp_path / "0/model.safetensors", "r+b") as file:
        file.seek(-5, 2), file.write(b"wrong")
    with static(tmp_path, handler) as server:
        with pytest.raises(fa.FormatError, match=r'"layer\.5" fails its checksum'):
            fa.Channel(server.url).get()
        weights = fa.Channel(server.url).get(pending=True).weights
        same_bits(weights["layer.0"], large(0)["layer.0"])
        with pytest.raises(fa.FormatError, match=r'"layer\.5" fails its checksum'):
            weights["layer.5"].data()


def test_a_server_that_ignores_ranges_is_asked_for_each_file_once(tmp_path):
    expected = large(0) | {"a.odd": np.ones(3, np.int8)}  # first in the map, and last in its file
    fa.Channel(tmp_path, max_shard_size=4 * MIB).publish(expected).result()
    with static(tmp_path) as server:
        same_weights(fa.Channel(server.url).get().weights, expected)
        paths = [x.path for x in server.requests]
        assert len(paths) == len(set(paths)) == 5  # the list, the manifest, the index, two shards
        streamed = load_from(fa.Channel(server.url)._backend.run.folder(0), False)
        same_weights(streamed, expected)


@pytest.mark.parametrize("in_folder", [pytest.param(False, marks=in_memory), True])
def test_our_server_lets_the_download_of_a_pruned_version_finish(in_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "_PAUSE_SECONDS", 3.0)  # longer than two publishes to a slow disk
    channel, gate = fa.Channel(tmp_path if in_folder else None, keep=1), Gate(MIB)
    channel.publish(expected := large(0, count=24)).result()
    with channel.serve() as server, Relay(server, gate) as relay:
        weights = fa.Channel(relay.url).get(pending=True).weights
        assert gate.reached.wait(PATIENCE)
        publish(channel, 1, 2)
        assert fa.Channel(server.url).versions() == [2]
        gate.opened.set()
        same_weights(weights, expected)


@in_memory
def test_bytes_that_wait_in_a_socket_are_not_overwritten_by_later_versions():
    channel, gate = fa.Channel(keep=1), Gate(10_000)
    channel.publish(expected := large(0, count=1, size=100_000)).result()
    with channel.serve() as server, Relay(server, gate) as relay, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(fa.Channel(relay.url).get)
        assert gate.reached.wait(PATIENCE)
        for seed in range(1, 6):
            channel.publish(large(seed, count=1, size=100_000)).result()
            assert fa.Channel(server.url).versions() == [seed]
        gate.opened.set()
        same_weights(waiting.result().weights, expected)


def test_a_version_that_a_static_server_loses_during_the_download_is_skipped(tmp_path):
    channel, armed = fa.Channel(tmp_path, keep=1), threading.Lock()

    def prune(request):
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            with armed:
                if channel.versions()[0] % 2 == 0:
                    publish(channel, channel.versions()[0] + 1)

    with static(tmp_path, Ranged, prune) as server:
        channel.publish(large(0)).result()
        assert check(fa.Channel(server.url).get()) == 1
        channel.publish(large(2)).result()
        with pytest.raises(fa.PendingError, match="Version 2 was removed"):
            fa.Channel(server.url).get(pending=True).weights.wait()


def test_a_follower_waits_for_a_server_and_notices_that_the_run_started_again(tmp_path):
    with (
        any_channel(tmp_path / "run") as first,
        first.serve() as server,
        ThreadPoolExecutor(1) as thread,
    ):
        publish(first, 0, 1)
        versions = fa.Channel(server.url).follow(timeout=PATIENCE)
        assert check(next(versions)) == 1
        waiting = thread.submit(next, versions)
        server.close()
        token = server.url.split(":")[2].split("@")[0]
        with pytest.raises(TimeoutError, match=r"was received within .* refused") as raised:
            fa.Channel(server.url).get(timeout=0.02)
        assert token not in str(raised.value)
        with (
            any_channel(tmp_path / "second") as second,
            second.serve(port=server.port, token=token),
        ):
            publish(second, 0)
            assert check(waiting.result()) == 0


def test_a_follower_gives_up_on_a_dead_server_after_its_bound(served):
    (channel, server), gate = served, Gate(MIB)
    channel.publish(large(0)).result()
    with Relay(server, gate) as relay:
        remote = fa.Channel(relay.url, storage_options=retrying(0.05))
        weights = remote.get(pending=True).weights
    gate.opened.set()
    for call in (weights.wait, remote.get, remote.versions, remote.follow().__next__):
        with pytest.raises(ConnectionError, match=r"retried for 0\.05 s"):
            call()


def test_a_timeout_ends_the_wait_for_a_server_that_stalls(served, monkeypatch):
    (channel, server), gate = served, Gate(MIB)
    monkeypatch.setattr(download, "_STALL_SECONDS", 0.05)
    channel.publish(large(0)).result()
    with Relay(server, gate) as relay:
        versions = fa.Channel(relay.url).follow(timeout=0.01)
        with pytest.raises(TimeoutError, match="stopped sending version 0"):
            next(versions)
        monkeypatch.undo()
        gate.opened.set()
        same_weights(next(versions).weights, large(0))


@pytest.mark.slow
def test_calls_that_time_out_leave_no_connection_waiting(served, monkeypatch):
    monkeypatch.setattr(backend, "_LONG_POLL_SECONDS", 2 * PATIENCE)
    monkeypatch.setattr(client, "_SILENCE_SECONDS", 2 * PATIENCE)
    monkeypatch.setattr(app, "_MAX_WAIT_SECONDS", 2 * PATIENCE)
    channel, server = served
    publish(channel, 0)
    remote = fa.Channel(server.url)
    for _ in range(20):
        with pytest.raises(TimeoutError):
            remote.get(1, timeout=0.02)
    eventually(lambda: len(server._app.descriptors()) <= 2)


def test_cancelling_pending_weights_ends_a_stalled_download(served):
    channel, server = served
    channel.publish(large(0, count=1, size=8 * MIB)).result()
    with Relay(server, gate := Gate(3 * MIB)) as relay:
        versions = fa.Channel(relay.url).follow(pending=True, timeout=5)
        weights = next(versions).weights
        assert gate.reached.wait(PATIENCE)
        weights.cancel()
        relay.on_bytes = lambda count, data: data  # for new connections
        publish(channel, 1)
        assert check(next(versions)) == 1
        gate.opened.set()


@pytest.mark.slow
def test_a_closing_server_first_waits_for_an_unfinished_publish(monkeypatch, tmp_path):
    monkeypatch.setattr(app, "_QUIET_SECONDS", 0.5)
    closing, drain = threading.Event(), app.App._drain
    monkeypatch.setattr(app.App, "_drain", lambda self: closing.set() or drain(self))

    def slow_values():
        closing.wait(PATIENCE)
        time.sleep(0.2)  # longer than a server with nothing to wait for takes to stop
        return np.ones(3, np.float32)

    with (
        ThreadPoolExecutor() as pool,
        any_channel(tmp_path / "run") as channel,
        channel.serve() as server,
    ):
        last = pool.submit(fa.Channel(server.url, storage_options=retrying(1)).get)
        eventually(server._app.descriptors)
        channel.publish({"w": fa.submit(slow_values, returns=fa.Spec(3, "float32"))})
    same_bits(last.result().weights["w"], np.ones(3, np.float32))


def test_a_timeout_does_not_interrupt_a_slow_download(served, monkeypatch):
    (channel, server), expected = served, large(0, count=1)
    monkeypatch.setattr(download, "_STALL_SECONDS", 0.6)
    channel.publish(expected).result()
    with Relay(server, lambda _, data: time.sleep(len(data) / MIB) or data) as relay:
        same_weights(fa.Channel(relay.url).get(timeout=0).weights, expected)


def test_cancelled_steps_do_not_start_the_download_again(served):
    (channel, server), gate = served, Gate(MIB)
    channel.publish(large(0)).result()

    async def main(versions):
        while not gate.reached.is_set():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(versions), 0.005)
        gate.opened.set()
        return await anext(versions)

    with Relay(server, gate) as relay:
        same_weights(asyncio.run(main(fa.Channel(relay.url).follow())).weights, large(0))
        assert relay.count < 6.5 * MIB


@in_memory
def test_follow_ends_after_the_last_version_when_a_channel_in_memory_is_closed(served):
    channel, server = served
    versions = fa.Channel(server.url).follow(timeout=PATIENCE)
    publish(channel, 0, 1)
    channel.close()
    assert check(next(versions)) == 1
    server.close()
    assert list(versions) == []


def test_a_url_can_only_be_followed(served):
    remote = fa.Channel(url := served[1].url)
    for call in (lambda: remote.publish(weights_of(0)), lambda: remote.rollback(0)):
        with pytest.raises(RuntimeError, match="can only be followed"):
            call()
    with pytest.raises(ValueError, match="already served"):
        remote.serve()
    for options in ({"keep": 3}, {"deltas": True}, {"storage_options": {"region": "x"}}):
        with pytest.raises(ValueError, match=r"publisher's settings|not among"):
            fa.Channel(url, **options)


@posix_only("fork")
def test_a_pickled_channel_and_a_forked_one_follow_in_a_worker(served):
    channel, server = served
    publish(channel, 0)
    remote = fa.Channel(server.url)
    assert check_newest(remote) == 0
    assert b"channel.http" not in pickle.dumps(remote)
    with ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        pool = stack.enter_context(ProcessPoolExecutor(1, fork))
        assert pool.submit(check_newest, remote).result(PATIENCE) == 0
        publish(channel, 1)
        (child := fork.Process(target=lambda: [check(remote.get(1)) for _ in range(9)])).start()
        assert [check_newest(remote) for _ in range(9)] == [1] * 9
        child.join(PATIENCE)
        assert child.exitcode == 0


def test_a_run_from_an_older_release_gets_checksums_from_our_server(tmp_path, caplog):
    publish(fa.Channel(tmp_path, deltas=True), 0, 1)
    for path in tmp_path.glob("*/.channel.json"):
        path.write_text(json.dumps(dict(list(json.loads(path.read_text()).items())[:5])))
    with static(tmp_path) as server:
        with pytest.raises(fa.FormatError, match="has no checksums"):
            fa.Channel(server.url).get(0)
        (tmp_path / ".versions.json").unlink()
        assert fa.Channel(server.url).versions() == [] and "float-array serve" in caplog.text
    with fa.Channel(tmp_path).serve() as server:
        assert [check(fa.Channel(server.url).get(x)) for x in (0, None)] == [0, 1]


def test_a_run_that_is_deleted_and_started_again_is_followed(tmp_path):
    publish(fa.Channel(run := tmp_path / "run"), 0, 1)
    with fa.Channel(run).serve() as server:
        versions = fa.Channel(server.url).follow(timeout=PATIENCE)
        assert check(next(versions)) == 1
        shutil.rmtree(run, ignore_errors=WINDOWS)  # there, an open file may keep its folder
        publish(fa.Channel(run), 0)
        assert check(next(versions)) == 0


@pytest.mark.slow
def test_a_follower_needs_no_extra_holds_one_copy_and_survives_ctrl_c(served):
    channel, server = served
    channel.publish({f"w.{i}": np.full(8 * MIB, i, np.uint8) for i in range(8)}).result()
    code = """
        import signal, threading
        sys.modules["aiohttp"] = sys.modules["obstore"] = None
        remote = fa.Channel(sys.argv[1])
        before = peak_mib()
        assert remote.get().weights["w.7"][-1].item() == 7
        assert peak_mib() - before < 64 + 16, peak_mib() - before

        for delay in (0.001, 0.005, 0.02):
            try:
                if sys.platform == "win32":
                    threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
                else:
                    signal.signal(signal.SIGALRM, signal.default_int_handler)
                    signal.setitimer(signal.ITIMER_REAL, delay)
                remote.get(), remote.get(1)
            except KeyboardInterrupt:
                pass
        assert remote.get().weights["w.3"][-1].item() == 3
        remote.get(pending=True)  # the exit does not wait for it
    """
    assert run_python(code, server.url).stderr == ""
