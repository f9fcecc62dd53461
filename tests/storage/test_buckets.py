"""S3, and the behavior that all remote stores share, against moto on loopback."""

import pickle
import re
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import combinations

import numpy as np
import pytest
import safetensors.numpy

import float_array as fa
from float_array.arrays.base import wrap
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.cli.main import main
from float_array.sources.file import FileTensor
from float_array.storage.registry import locate
from float_array.storage.remote import lock, object_writes, prefetch
from float_array.storage.remote.errors import translate_error
from float_array.storage.remote.file import Range, RemoteFile, coalesce
from float_array.workers.lazy_pickle import LazyPickle
from tests.checkpoints.samples import version
from tests.platforms import optional, posix_only
from tests.storage.servers import KEY, SECRET
from tests.support import PATIENCE, ROOT, run_python, same_weights

pytestmark = pytest.mark.slow
torch, jax = optional("torch"), optional("jax")

TABLE = np.arange(12 << 18, dtype=np.float32).reshape(-1, 1024)  # 12 MiB: two ranges, two parts
_PAUSE = timedelta(milliseconds=1)
FAST_RETRIES = {
    "retry_config": {
        "max_retries": 2,
        "backoff": {"init_backoff": _PAUSE, "max_backoff": 2 * _PAUSE, "base": 2},
    }
}


def names(url):
    return locate(url).store.names(url)


def sent(requests):
    return sum(request["bytes"] for request in requests)


@pytest.fixture
def table(server):
    if not locate(url := "s3://bucket/table.safetensors").exists():
        fa.save({"t": TABLE}, url)
    server.set()
    return url


@pytest.mark.smoke
def test_shards_open_in_four_round_trips_with_only_their_headers(server, bucket):
    weights = {f"w{i}": np.full(1 << 18, i, np.float32) for i in range(8)}
    fa.save(weights, bucket, max_shard_size=1 << 20)
    server.ask("PUT", f"/{bucket[5:]}/config.json", b'{"a": 1}')
    server.set()
    loaded = fa.load(bucket)
    requests = server.requests()
    assert len(requests) == 1 + 2 + 8 + 1  # a listing, the JSON files, the shards, a listing
    assert sent(requests) < loaded.nbytes / 100 and loaded.description.config == {"a": 1}
    same_weights(loaded, weights)


@pytest.mark.smoke
@pytest.mark.parametrize("origin", ["memory", "file"])
def test_a_large_transpose_is_uploaded_intact(server, bucket, origin, tmp_path):
    fa.save({"t": TABLE}, tmp_path)
    table = TABLE if origin == "memory" else fa.load(tmp_path)["t"]
    fa.save({"t": table.T}, f"{bucket}/t.safetensors")
    stored = safetensors.numpy.load(server.ask("GET", f"/{bucket[5:]}/t.safetensors"))
    same_weights(stored, {"t": TABLE.T})


def test_a_multipart_upload_is_a_valid_safetensors_file(server, table):
    content = server.ask("GET", "/bucket/table.safetensors")
    assert np.array_equal(safetensors.numpy.load(content)["t"], TABLE)


@pytest.mark.parametrize(
    ("key", "most"),
    [(np.s_[100:1700], 2), (np.s_[7], 1), (np.s_[[2900, 40, 41, 1500, 40]], 3), (np.s_[::512], 6)],
    ids=["rows", "row", "ids", "steps"],
)
def test_a_slice_reads_about_its_own_bytes(server, table, key, most):
    array = fa.load(table)["t"]
    server.set()
    assert np.array_equal(array[key].data(), TABLE[key])
    requests = server.requests()
    assert len(requests) <= most and sent(requests) <= TABLE[key].nbytes


@pytest.mark.smoke
def test_any_view_of_a_remote_tensor_has_numpys_values(table):
    array, rng = fa.load(table)["t"].reshape(48, 64, 1024), np.random.default_rng(0)
    for _ in range(8):
        ends = [sorted(rng.integers(0, size, 2)) for size in array.shape]
        key = tuple(slice(a, b + 1, rng.choice([1, 1, 3])) for a, b in ends)
        order = rng.permutation(3).tolist()
        expected = TABLE.reshape(array.shape)[key].transpose(order) + 1
        assert np.array_equal((array[key].transpose(*order) + 1).data(), expected)


ROWS, COLUMNS = np.random.default_rng(0).integers(0, 1024, (2, 100))
READS = {
    "columns": lambda x, _: x[:, COLUMNS],
    "rows of the transpose": lambda x, _: x.T[COLUMNS],
    "pairs": lambda x, _: x[3 * ROWS, COLUMNS],
    "mask": lambda x, _: x[TABLE % 5000 == 0],
    "strides": lambda x, _: x[::3, ::7],
    "reshaped slice": lambda x, _: x[1:].reshape(-1)[5:],
    "joined": lambda x, library: library.concatenate([x[2000:], x[:2000]])[10:],
    "broadcast": lambda x, _: (x[1:] + x[0])[10:],
    "max": lambda x, _: x.max(axis=0),
    "argmax": lambda x, _: x.argmax(axis=1),
}


@pytest.mark.parametrize("read", READS)
def test_any_read_fetches_each_byte_once_in_few_round_trips(server, table, read):
    array = fa.load(table)["t"]
    server.set(delay=0.03)
    assert np.array_equal(READS[read](array, fa).data(), READS[read](TABLE, np))
    requests = server.requests()
    assert sent(requests) <= 1.01 * TABLE.nbytes
    assert len(requests) <= 4 or max(x["depth"] for x in requests) <= len(requests) / 2


def test_chunks_are_prefetched(server, table):
    array = fa.chunked(fa.load(table)["t"], max_chunk_size=1 << 16)
    server.set()
    assert np.array_equal(np.concatenate([values for _, values in array.chunks()]), TABLE)
    assert len(server.requests()) == 2


def test_a_download_that_is_longer_than_the_window_is_prefetched_to_its_end(
    server, table, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(prefetch, "_WINDOW_BYTES", 1)
    file = locate(table, download=True).open()
    assert len(server.requests()) == 3  # one to open the file, and two ranges
    assert file.read(0, file.size).endswith(TABLE.tobytes())


def test_close_ranges_are_merged_up_to_a_size():
    ranges = [Range(*ends) for ends in [(0, 4), (1, 2), (6, 9), (9, 12), (15, 16)]]
    merged = coalesce(ranges, max_gap=2, max_size=10)
    assert [(x.start, x.stop) for x in merged] == [(0, 9), (9, 12), (15, 16)]


def test_header_reads_and_hinted_ranges_are_cached_and_tensor_reads_are_not(server, table):
    file, content = locate(table).open(), server.ask("GET", "/bucket/table.safetensors")
    server.set()
    file.will_read([(1 << 20, (1 << 20) + 8), ((1 << 20) + 99, (1 << 20) + 200)])
    for start in (1 << 20, (1 << 20) + 100, 2 << 20, (2 << 20) + 100):
        assert file.read(start, 8) == content[start : start + 8]
    assert len(server.requests()) == 2
    for _ in range(2):
        file.read_into(3 << 20, out := memoryview(bytearray(8)), "t")
        assert out == content[3 << 20 :][:8]
    assert [request["bytes"] for request in server.requests()] == [8, 8]


def test_hinted_ranges_that_overlap_at_the_limit_are_fetched_once(server, table, monkeypatch):
    monkeypatch.setattr("float_array.storage.remote.file._MAX_HINTED_BYTES", 1000)
    file, content = locate(table).open(), server.ask("GET", "/bucket/table.safetensors")
    start = 1 << 20
    server.set()
    file.will_read([(start, start + 990), (start + 900, start + 1050)])
    assert file.read(start + 950, 8) == content[start + 950 :][:8]
    assert [request["bytes"] for request in server.requests()] == [1000]


@posix_only("fork")
def test_a_forked_child_does_not_wait_for_the_prefetching_of_its_parent(server, table):
    code = """
        import os, signal
        from float_array.storage.registry import locate
        from float_array.storage.remote.prefetch import Prefetcher, RangeRequest
        file = locate(sys.argv[1]).open()
        with Prefetcher([[RangeRequest(file, 0, file.size)]]):
            child = os.fork()
            signal.alarm(120)
            assert np.frombuffer(file.read(file.size - 4, 4), "f4") == (12 << 18) - 1
        assert not child or os.waitpid(child, 0)[1] == 0
    """
    server.set(delay=0.3)
    run_python(code, table)


def published(weights, folder):
    with fa.Channel(folder, deltas=True) as channel:
        channel.publish(weights.map(lambda _, x: np.ones(x.shape, x.dtype))).result()
        channel.publish(weights).result()


def one_device():
    return jax.sharding.SingleDeviceSharding(jax.devices()[0])


READERS = {
    "data": lambda weights, _: weights.data(),
    "materialize": lambda weights, _: weights.materialize().wait(),
    "to_torch": lambda weights, _: torch.Tensor and fa.to_torch(weights),
    "to_jax": lambda weights, _: jax.Array and fa.to_jax(weights),
    "sharded": lambda weights, _: fa.to_jax(weights, sharding=one_device()),
    "digest": lambda weights, _: fa.digest(weights),
    "compare": lambda weights, _: fa.compare(weights, weights.map(lambda _, x: np.ones(x.shape))),
    "cast": lambda weights, folder: fa.save(fa.cast(weights, "float16"), folder),
    "submit": lambda weights, _: fa.submit(len, weights).result(),
    "per_worker": lambda weights, _: fa.submit(abs, fa.per_worker(len, weights)).result(),
    "delta": published,
    "npz": lambda weights, folder: fa.save(weights, folder / "a.npz"),
}


@pytest.mark.parametrize("reader", READERS)
def test_many_small_tensors_are_read_in_a_few_large_ranges(server, reader, tmp_path):
    if not locate(url := "s3://bucket/many.safetensors").exists():
        fa.save({f"h.{i}": np.full(8192, i, np.float32) for i in range(200)}, url)
    weights = fa.load(url)
    server.set()
    READERS[reader](weights, tmp_path)
    requests = server.requests()
    most = 40 if reader == "delta" else 3  # deltas read blocks in a random order
    assert len(requests) <= most and sent(requests) <= weights.nbytes


@pytest.mark.parametrize("reader", ["data", "materialize", "to_jax"])
def test_large_tensors_stay_in_the_memory_that_they_were_fetched_into(
    server, bucket, reader, monkeypatch
):
    weights = {"a": TABLE[:300], "b": TABLE[300:2900].view("int16"), "c": TABLE[:1], "d": TABLE[1]}
    fa.save(weights, bucket)
    loaded, buffers, fetch = fa.load(bucket), [], RemoteFile.fetch
    monkeypatch.setattr(RemoteFile, "fetch", lambda *x: (buffers.append(x[2]), fetch(*x))[1])
    server.set()
    read = {name: np.asarray(x) for name, x in READERS[reader](loaded, None).items()}
    same_weights(read, weights)
    assert sent(server.requests()) <= loaded.nbytes
    shared = [name for name in weights if any(np.shares_memory(read[name], x) for x in buffers)]
    assert shared == ["a", "b"]


def test_overlapping_parts_of_a_remote_tensor_are_each_read_correctly(table, monkeypatch):
    monkeypatch.setattr(
        prefetch, "_WIDE_WINDOW_BYTES", 1
    )  # so that readers overtake the prefetcher
    array, rng = fa.load(table)["t"], np.random.default_rng(0)
    file, start = array._fa_source.file, array._fa_source.offset
    for _ in range(4):
        rows = {str(i): sorted(rng.integers(0, 7, 2) * 512) for i in range(4)}
        parts = {
            name: wrap(FileTensor(file, start + 4096 * a, (b - a, 1024), TABLE.dtype, name))
            for name, (a, b) in ((name, map(int, ends)) for name, ends in rows.items())
        }
        read = fa.WeightMap(parts).materialize().data()
        same_weights(read, {name: TABLE[a:b] for name, (a, b) in rows.items()})
        assert not any(np.shares_memory(*pair) for pair in combinations(read.values(), 2))


@pytest.mark.parametrize("writer", ["zip", "legacy", "deflated"])
def test_other_libraries_files_are_read_by_ranges(server, bucket, writer, tmp_path):
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.random((100, 200), np.float32) for i in range(5)}
    with (tmp_path / "file").open("wb") as file:
        if writer == "deflated":
            np.savez_compressed(file, **weights)
        else:
            tensors = {name: torch.from_numpy(x) for name, x in weights.items()}
            torch.save(tensors, file, _use_new_zipfile_serialization=writer == "zip")
    server.ask("PUT", f"/{bucket[5:]}/w.bin", (tmp_path / "file").read_bytes())
    same_weights(fa.load(f"{bucket}/w.bin"), weights)


@pytest.mark.smoke
def test_a_replaced_file_fails_a_lazy_map_but_not_a_materialized_one(bucket, tmp_path):
    fa.save({"t": TABLE[:64]}, bucket)
    lazy, in_memory = fa.load(bucket), fa.load(bucket).materialize().wait()
    fa.save_async({"t": TABLE[64:128]}, bucket).result()
    assert lazy.is_stale() and np.array_equal(in_memory["t"], TABLE[:64])
    with pytest.raises(fa.FormatError, match="replaced or removed after it was opened"):
        lazy.data()


def test_current_shards_are_never_overwritten_and_an_equal_index_hides_no_save(server, bucket):
    fa.save(version(1), bucket, max_shard_size=128)
    first, shards = fa.load(bucket), names(bucket)[:2]
    server.set()
    fa.save(version(2), bucket, max_shard_size=128)
    puts = [each["line"] for each in server.requests() if each["line"].startswith("PUT")]
    assert puts and not any(shard in line for shard in shards for line in puts)
    fa.save(version(3), bucket, max_shard_size=128)
    assert len(names(bucket)) == 3 and first.is_stale()


@pytest.mark.parametrize("fault", [429, 503, "reset", "short"])
def test_transient_faults_are_retried_and_persistent_ones_raise(server, table, fault):
    array = fa.load(table, storage_options=FAST_RETRIES)["t"]
    server.set(faults=[("GET", fault, 2)])
    assert np.array_equal(array[100:200].data(), TABLE[100:200])
    server.set(faults=[("GET", fault, 99)])
    with pytest.raises(ConnectionError, match=table):
        array[100:200].data()
    assert len(server.requests()) == 3
    server.set(faults=[("GET", fault, 2)])  # digest reads through a prefetcher
    assert fa.digest({"t": array}) == fa.digest({"t": TABLE})
    server.set(faults=[("GET", fault, 99)])
    with pytest.raises(ConnectionError, match=table):
        fa.digest({"t": array})


def test_a_read_that_stalls_times_out(server, table):
    options = FAST_RETRIES | {"client_options": {"read_timeout": "500ms"}}
    options["retry_config"] = {"max_retries": 0}
    array = locate(table, options)
    server.set(faults=[("GET", "stall", 9)])
    with pytest.raises(ConnectionError, match="timed out"):
        array.open()


def test_missing_denied_and_unreachable_are_three_errors_with_the_url_and_no_secret(server, table):
    def fails(kind, url, **options):
        with pytest.raises(kind) as caught:
            fa.load(url, storage_options=server.options | FAST_RETRIES | options)
        shown = "".join(traceback.format_exception(caught.value))
        assert url in str(caught.value) and SECRET not in shown and KEY not in shown

    for url in ("s3://bucket/absent", "s3://bucket/absent.safetensors", "s3://absent/model"):
        fails(FileNotFoundError, url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        fails(ConnectionError, table, endpoint=endpoint, client_options={"read_timeout": "20ms"})
    server.set(faults=[("", 403, 999)])
    for url in (table, "s3://bucket/folder"):
        fails(PermissionError, url)
    with pytest.raises(PermissionError, match=table):
        fa.save(version(1), table)


def test_a_failed_search_for_credentials_is_reported_as_such():
    text = "Generic S3 error: Error performing PUT http://host/latest/api/token in 1s"
    assert "No credentials" in str(translate_error("s3://b/x", "GenericError", text))


def test_a_reader_that_may_not_list_finds_the_usual_names(server, bucket):
    fa.save(version(1), bucket, max_shard_size=128)
    server.set(faults=[(r"list-type|(model\.safetensors|config\.json|modules\.json) ", 403, 999)])
    same_weights(fa.load(bucket), version(1))


@pytest.mark.parametrize("fault", ["partNumber=2", "POST.*uploadId", "index.json"])
def test_a_save_that_fails_leaves_the_old_version_and_no_upload(server, bucket, fault):
    fa.save(version(1), bucket)
    server.set(faults=[(fault, 400, 9)])
    with pytest.raises(OSError, match=f"{bucket}.* 400"):
        fa.save({"a": TABLE[:1], "t": TABLE[:2200]}, bucket, max_shard_size=8192)
    server.set()
    same_weights(fa.load(bucket), version(1))
    assert not server.open_uploads()
    if fault != "index.json":  # the writer cannot know whether the index was stored
        assert names(bucket) == ["model.safetensors"]


def test_writers_share_a_lock_and_the_lock_of_a_dead_writer_expires(server, bucket, monkeypatch):
    start = threading.Barrier(3)

    def save(number):  # not through save(), which would queue the saves itself
        start.wait(PATIENCE)
        destination = Destination.of(bucket)
        SavePlan(fa.WeightMap(version(number)), destination, SaveOptions(max_shard_size=128)).run()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(save, [1, 2, 3]))
    weights = fa.load(bucket)
    same_weights(weights, version(int(weights["h.0.w"][0]) // 100))
    assert len(names(bucket)) == 3
    server.ask("PUT", lease := f"/{bucket[5:]}/{lock.LOCK_FILE}", b"dead")
    monkeypatch.setattr(lock, "SECONDS", 0.2)
    fa.save(version(4), bucket)
    assert b"NoSuchKey" in server.ask("GET", lease)


def test_a_writer_that_has_lost_its_lock_commits_nothing(server, bucket, monkeypatch):
    fa.save(version(1), bucket, max_shard_size=128)
    monkeypatch.setattr(lock, "SECONDS", 0)
    monkeypatch.setattr(lock.Lease, "_keep_renewing", lambda _: None)

    def overtaken(values):
        server.ask("PUT", f"/{bucket[5:]}/{lock.LOCK_FILE}", b"another")
        return values

    slow = fa.WeightMap(version(2)).map(
        lambda _, x: fa.blockwise(overtaken, fa.chunked(x), dtype=x.dtype)
    )
    with pytest.raises(TimeoutError, match="another writer took it"):
        fa.save(slow, bucket, max_shard_size=128)
    same_weights(fa.load(bucket), version(1))


def test_a_download_is_fetched_once_and_again_when_it_is_replaced(
    server, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for start in (0, 600):
        weights = {"a": TABLE[start : start + 300], "b": TABLE[start + 300 : start + 600]}
        fa.save(weights, bucket, max_shard_size="2MB")
        first = fa.load(bucket, download=True)
        server.set()
        same_weights(fa.load(bucket, download=True), weights)
        assert sent(server.requests()) < first.nbytes / 50 and not first.is_stale()
        assert len(list(tmp_path.rglob("*.safetensors"))) == 2
    fa.save(version(1), bucket)
    assert first.is_stale()
    same_weights(first, weights)


def test_a_pickle_has_the_given_options_and_none_from_the_environment(server, table):
    pickled = pickle.dumps(LazyPickle(fa.load(table)["t"]))
    assert len(pickled) < 2000 and SECRET.encode() not in pickled
    given = fa.load(table, storage_options=server.options)
    assert SECRET.encode() in pickle.dumps(LazyPickle(given["t"]))
    assert SECRET not in repr(given) and SECRET.encode() not in pickle.dumps(given)


@posix_only("fork")
def test_forked_workers_read_by_reference_after_their_parent_has_used_the_store(table):
    done = run_python(f"""
        import multiprocessing, os, signal
        from concurrent.futures import ProcessPoolExecutor
        import numpy as np, float_array as fa
        signal.alarm(120)
        array = fa.load({table!r})["t"]
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print(pool.submit(int).result(), fa.submit(np.max, array[:99], executor=pool).result())
        for _ in range(2):  # a child, and its child
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                break
            signal.alarm(120)
            assert array[99, 0].item() == 99 * 1024
        assert array[200, 0].item() == 200 * 1024
    """)
    assert done.returncode == 0 and f"{99 * 1024 - 1}" in done.stdout, done.stderr


def test_the_commands_work_from_store_to_store(server, bucket, capsys):
    a, b, c = (f"{bucket}/{name}" for name in ("a", "b-1.5", "c"))
    fa.save(version(1), a)
    server.ask("PUT", f"/{a[5:]}/config.json", b'{"dtype": "float32"}')
    assert main(["convert", a, b, "--dtype", "float16", "--max-shard-size", "64"]) == 0
    assert b"float16" in locate(f"{b}/config.json").read()
    assert main(["convert", a, b]) == 2 and "--force" in capsys.readouterr().err
    assert main(["merge", a, b, "-o", c]) == 0
    assert main(["diff", a, c]) == main(["inspect", b, "--stats"]) == main(["digest", c]) == 0
    assert main(["convert", b, b, "--force", "--max-shard-size", "64"]) == 0
    assert fa.compare(fa.load(b), version(1)).ok


def test_gcs_is_read_and_written_through_its_xml_interface(server, table):
    """moto supports enough of the GCS XML API. Requests are unsigned, and go only to moto."""
    options = {"base_url": server.endpoint, "skip_signature": True}
    options["service_account_key"] = (
        f'{{"gcs_base_url": "{server.endpoint}", "disable_oauth": true, "client_email": "", '
        '"private_key": "", "private_key_id": ""}'
    )
    array = fa.load("gs://bucket/table.safetensors", storage_options=options)["t"]
    assert np.array_equal(array[500:600].data(), TABLE[500:600])
    for size in (None, 1, 1):
        weights = {"t": array, "u": array[:2]}
        fa.save(weights, "gs://bucket/gcs", max_shard_size=size, storage_options=options)
        same_weights(fa.load("gs://bucket/gcs", storage_options=options), weights)
    assert len(locate("s3://bucket/gcs").store.names("s3://bucket/gcs")) == 3


def test_azure_is_read_by_ranges(server, table):
    """moto answers Azure's plain reads, but not Azure's listings."""
    options = {"endpoint": server.endpoint, "account_name": "made-up", "skip_signature": True}
    server.set(faults=[("comp=list", 403, 9)])
    array = fa.load("az://bucket/table.safetensors", storage_options=options)["t"]
    assert np.array_equal(array[500:600].data(), TABLE[500:600])


def test_the_manuals_example_runs(server):
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/stores.md").read_text(), re.DOTALL)[1], {})
    assert fa.load("s3://bucket/small")["bias"].dtype.name == "bfloat16"


def test_workers_of_a_pool_and_of_dask_fetch_and_upload_for_themselves(
    table, server, bucket, tmp_path
):
    assert optional("distributed").Client
    code = f"""
        import multiprocessing, os
        from concurrent.futures import ProcessPoolExecutor
        import distributed, numpy as np
        from float_array.storage.remote.file import RemoteFile
        weights = fa.load({table!r}).map(lambda _, x: x[100:200] + 1)
        RemoteFile.fetch = None  # in this process
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            fa.save(weights, "pool", executor=pool)
        local = dict(n_workers=1, host="127.0.0.1", dashboard_address=None)
        with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
            fa.save(weights, "dask", executor=fa.DaskExecutor(client))
            fa.save({{"x": (ones := fa.FloatBuffer(np.ones(1024, np.float32)))}}, "own.safetensors")
            given = weights["t"] + fa.load("own.safetensors")["x"]
            os.remove("own.safetensors")  # as it is missing on another machine
            added = fa.submit(np.add, given, ones, returns=given, executor=fa.DaskExecutor(client))
            np.save("added.npy", added.data())
            weights["u"] = weights["t"] * 2
            fa.save(weights, "{bucket}-b", executor=fa.DaskExecutor(client), max_shard_size=1)
    """
    run_python(code, cwd=tmp_path)
    for name in ("pool", "dask"):
        same_weights(fa.load(tmp_path / name), {"t": TABLE[100:200] + 1})
    assert np.array_equal(np.load(tmp_path / "added.npy"), TABLE[100:200] + 3)
    same_weights(fa.load(f"{bucket}-b"), {"t": TABLE[100:200] + 1, "u": (TABLE[100:200] + 1) * 2})


@pytest.mark.parametrize("seconds", [0, 999], ids=["while writing", "after writing"])
def test_a_worker_that_outlives_a_failed_save_stops_and_leaves_nothing(
    server, bucket, seconds, monkeypatch
):
    monkeypatch.setattr(object_writes, "_CHECK_SECONDS", seconds)
    begun, failed, made = threading.Event(), threading.Event(), []

    def late(region):
        begun.set()
        assert failed.wait(PATIENCE)
        made.append(region)
        return np.ones(region[0].stop - region[0].start, np.float32)

    def broken(region):
        assert begun.wait(PATIENCE)
        raise ZeroDivisionError

    old = {"a": np.zeros(2), "b": np.zeros(2)}
    with ThreadPoolExecutor(2) as pool:
        fa.save(old, bucket, executor=pool)  # one file
        fa.save(old, bucket, executor=pool, max_shard_size=1)
        before = server.ask("GET", f"/bucket?list-type=2&prefix={bucket[12:]}/")
        new = {
            "a": fa.from_chunks(late, 3 << 18, max_chunk_size=1 << 18),
            "b": fa.from_chunks(broken, 2),
        }
        with pytest.raises(ZeroDivisionError):
            fa.save(new, bucket, executor=pool, max_shard_size=1)
        failed.set()
    assert server.ask("GET", f"/bucket?list-type=2&prefix={bucket[12:]}/") == before
    assert len(made) == (3 if seconds else 1)
    assert before.count(b"<Key>") == 3 and not server.open_uploads()
    same_weights(fa.load(bucket), old)


def test_a_distributed_checkpoint_is_read_from_a_bucket(server, bucket, tmp_path):
    dcp = optional("torch.distributed.checkpoint")

    weights = {f"w{i}": TABLE[64 * i : 64 * (i + 1)] for i in range(24)} | {"t": TABLE[:1500]}
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({name: torch.tensor(x) for name, x in weights.items()}, checkpoint_id=tmp_path)
    for file in tmp_path.iterdir():
        server.ask("PUT", f"/{bucket[5:]}/{file.name}", file.read_bytes())
    loaded = fa.load(bucket)
    server.set()
    same_weights(loaded.data(), weights)
    requests = server.requests()
    assert len(requests) <= 3 and sent(requests) < 1.01 * loaded.nbytes
