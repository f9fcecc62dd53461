"""Saves and loads with buckets, web servers and network disks that fail or misbehave."""

import errno
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import float_array as fa
from float_array.cli.main import main
from float_array.formats import flat_writer
from float_array.storage import local_locks
from float_array.storage.remote import obstore_client as settings
from tests.checkpoints.samples import version
from tests.platforms import WINDOWS, linux_only, optional, posix_only
from tests.storage.servers import SECRET
from tests.storage.test_buckets import FAST_RETRIES, TABLE, names, sent
from tests.support import model_folder, run_python, same_weights

pytestmark = pytest.mark.slow
torch = optional("torch")
dcp = optional("torch.distributed.checkpoint")

QUICK = {"retry_config": {"backoff": FAST_RETRIES["retry_config"]["backoff"]}}


@pytest.mark.parametrize(
    "fault",
    [
        ("PUT", 503, 40),
        ("list-type", "short", 2),
        ("partNumber=2", "400 RequestTimeout", 2),
        ("PUT.*index", "400 RequestTimeout", 2),
        ("POST.*uploadId", "lost", 1),
        ("PUT.*index", "lost", 1),
        ("PUT.*lock", "lost", 2),
    ],
    ids=str,
)
def test_a_save_survives_transient_errors(server, bucket, fault):
    weights = {"a": TABLE[:2], "t": TABLE.T}
    server.set(faults=[fault])
    fa.save(weights, bucket, max_shard_size=8192, storage_options=QUICK)
    same_weights(fa.load(bucket), weights)
    assert not server.open_uploads()


def test_a_publish_whose_reply_is_lost_still_succeeds(server, bucket):
    channel = fa.Channel(bucket, storage_options=QUICK)
    server.set(faults=[(r"PUT.*\.channel\.json", "lost", 2)])
    assert channel.publish(version(1)).result() == 0 and channel.versions() == [0]


def test_one_stalled_read_is_retried(server, bucket):
    fa.save(version(1), bucket := f"{bucket}/certificate-classifier")
    server.set(faults=[("GET.*safetensors", "reset", 1), ("GET.*safetensors", "stall", 1)])
    options = QUICK | {"client_options": {"read_timeout": "300ms"}}
    same_weights(fa.load(bucket, storage_options=options), version(1))


@pytest.mark.parametrize("size", [None, 128])
@pytest.mark.parametrize("denied", ["DELETE", "list-type", "GET"])
def test_a_first_save_needs_only_the_right_to_write(server, bucket, denied, size, tmp_path):
    server.set(faults=[(denied, 403, 999)])
    for number in (1, 2):
        fa.save(version(number), f"{bucket}/Llama-3.1-8B", max_shard_size=size)
    fa.save(version(3), tmp_path)
    assert main(["convert", str(tmp_path), f"{bucket}/converted"]) == 0
    server.set()
    same_weights(fa.load(f"{bucket}/Llama-3.1-8B"), version(2))


def test_shards_that_cannot_replace_a_single_file_raise(server, bucket):
    fa.save(version(1), bucket)
    server.set(faults=[("DELETE", 403, 999)])
    with pytest.raises(PermissionError, match=r"model\.safetensors"):
        fa.save(version(2), bucket, max_shard_size=128)


def test_explicit_options_win_and_do_not_mix_with_the_environment(server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{server.endpoint}/elsewhere")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-store")
    monkeypatch.setenv("AWS_USER_AGENT", "mine")
    fa.save(version(1), bucket, storage_options=server.options)
    requests = server.requests()
    assert all(" /bucket" in each["line"] and each["agent"] == "mine" for each in requests)
    assert not any(each["token"] for each in requests)


def test_explicit_credentials_that_obstore_would_ignore_are_forced_or_refused():
    environment = {"AZURE_STORAGE_ACCOUNT_KEY": "theirs"}
    keywords = settings.store_keywords("az://c", {"sas_key": "sig=ours"}, environment, {})
    assert keywords["credential_provider"]() == {"sas_token": "sig=ours", "expires_at": None}
    with pytest.raises(ValueError, match="would be used instead"):
        settings.store_keywords("az://c", {"client_secret": "ours"}, environment, {})


def test_an_error_quotes_what_the_server_answered(server, bucket):
    server.set(faults=[("", f"400 ExpiredToken The token {SECRET} has expired.", 99)])
    with pytest.raises(OSError, match=r'400 ExpiredToken, "The token \.\.\. has expired\."'):
        fa.load(bucket)


def test_odd_keys_and_folder_markers_hide_no_model_and_no_run(server, bucket, tmp_path):
    fa.save(version(1), model := f"{bucket}/Llama-3.1-8B/", max_shard_size=128)
    channel = fa.Channel(f"{bucket}/run")
    channel.publish(version(1)).result()
    for key in ("Llama-3.1-8B", "Llama-3.1-8B//log", "Llama-3.1-8B/config.json", "run//log"):
        server.ask("PUT", f"/{bucket[5:]}/{key}", b"{}" * key.endswith("json"))
    assert channel.publish(version(2)).result() == 1
    assert main(["convert", model[:-1], str(tmp_path)]) == 0 and (tmp_path / "config.json").exists()
    same_weights(fa.load(tmp_path), version(1))


@pytest.mark.parametrize("on_web", [False, True])
def test_a_reply_with_no_length_is_read(server, bucket, on_web):
    fa.save(version(1), bucket, max_shard_size=128)
    server.ask("PUT", f"/{bucket[5:]}/config.json", b'{"a": 1}')
    server.set(faults=[(r"GET.*\.json", "no length", 999)])
    weights = fa.load(bucket.replace("s3:/", server.endpoint) if on_web else bucket)
    same_weights(weights, version(1))
    assert weights.description.config == {"a": 1}


def test_a_server_with_no_etag_or_date_never_gives_a_mix(server, bucket):
    fa.save({"t": TABLE[:600]}, bucket)
    server.set(faults=[("GET", "no validator", 999)])
    weights = fa.load(bucket.replace("s3:/", server.endpoint))
    assert not weights.is_stale()
    server.ask(
        "PUT", f"/{bucket[5:]}/model.safetensors", safetensors.numpy.save({"t": -TABLE[:600]})
    )
    same_weights(weights, {"t": TABLE[:600]})
    assert weights.is_stale()


def test_the_download_cache_repairs_itself_and_drops_pruned_versions(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    channel = fa.Channel(bucket, keep=1)
    for number in range(3):
        channel.publish(version(number)).result()
        gc.collect()  # Windows keeps a file that is still open
        same_weights(fa.load(bucket, download=True, mmap=not WINDOWS), version(number))
    (cached,) = tmp_path.rglob("*.safetensors")
    # Windows would deny these writes if the file were still mapped.
    for damaged in (cached.read_bytes()[:-1] + b"\1", b""):
        cached.write_bytes(damaged)
        same_weights(fa.load(bucket, download=True, mmap=not WINDOWS), version(2))


def test_a_remote_adapter_is_fetched_once(server, bucket):
    factors = {
        "q.lora_A.weight": TABLE[:64].reshape(16, -1),
        "q.lora_B.weight": TABLE[:32].reshape(-1, 16),
    }
    fa.save(factors, bucket)
    base, adapter = {"q.weight": np.zeros((2048, 4096), np.float32)}, fa.load(bucket)
    server.set()
    folded = fa.digest(fa.apply_lora(base, adapter, config={"r": 16}))
    assert sent(server.requests()) < 1.2 * adapter.nbytes
    assert folded == fa.digest(fa.apply_lora(base, factors, config={"r": 16}))


@linux_only("/proc")
def test_reading_from_a_bucket_leaves_little_resident(server, bucket):
    fa.save({f"w{i}": TABLE[:1024] for i in range(32)}, bucket, max_shard_size="16MiB")
    code = """
        rss = lambda: int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024
        weights = fa.load(sys.argv[1])
        before = rss()
        fa.digest(weights)
        print(rss() - before)
    """
    assert float(run_python(code, bucket).stdout) < 48


@posix_only("the models in the cache of the Hub")
def test_gpt2_with_every_matrix_transposed_reaches_a_bucket_intact(server, bucket):
    folder = model_folder("openai-community/gpt2")
    fa.save(fa.load(folder).map(lambda _, x: x.T), bucket, max_shard_size="200MB")
    with safetensors.safe_open(folder / "model.safetensors", "np") as original:
        left = set(original.keys())
        for shard in (name for name in names(bucket) if name.endswith(".safetensors")):
            stored = safetensors.numpy.load(server.ask("GET", f"/{bucket[5:]}/{shard}"))
            same_weights(stored, {name: original.get_tensor(name).T for name in stored})
            left -= stored.keys()
    server.delete_under(bucket)
    assert not left


@pytest.mark.parametrize("kind", ["x.pt", "x.npz", "shards", "dcp"])
def test_a_command_that_reads_a_file_verifies_its_checksums(tmp_path, kind, capsys):
    tensors = {name: torch.ones(300_000) for name in "ab"}
    if kind == "dcp":
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(tensors, checkpoint_id=tmp_path / kind)
    elif kind == "shards":
        fa.save(tensors, tmp_path / "shards/part.bin")
        index = '{"weight_map": {"a": "part.bin", "b": "part.bin"}}'
        (tmp_path / "shards/pytorch_model.bin.index.json").write_text(index)
    else:
        fa.save(tensors, tmp_path / kind)
    path = str(tmp_path / kind)
    assert main(["verify", path]) == 0
    with max(tmp_path.rglob("*.*"), key=lambda x: x.stat().st_size).open("r+b") as file:
        file.seek(2_000_001)
        file.write(b"\x55")
    assert main(["verify", path]) == 1 and '"b"' in capsys.readouterr().out
    for words in (["convert", path, f"{path}-out"], ["digest", path], ["diff", path, path]):
        assert main(words) == 2 and "checksum" in capsys.readouterr().err


def test_a_config_that_cannot_be_read_is_not_taken_as_absent(tmp_path, capsys):
    fa.save(version(1), model := tmp_path / "model")
    (model / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"},}')
    with pytest.warns(UserWarning, match="config.json is not valid JSON"):
        weights = fa.load(model)
    with pytest.raises(fa.FormatError, match=r"config\.json"):
        fa.cast(weights, "float16")
    assert main(["convert", str(model), str(tmp_path / "out")]) == 2


def test_a_file_that_is_rewritten_in_place_is_not_read_as_a_mixture(tmp_path):
    fa.save(version(1), path := tmp_path / "w.safetensors")
    os.utime(path, (1, 1))
    weights = fa.load(path, mmap=False)
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(fa.FormatError, match="rewritten in place"):
        weights.data()


@posix_only("resource limits")
def test_1100_shards_and_handles_need_fewer_than_256_descriptors(tmp_path):
    code = """
        import resource
        from concurrent.futures import ProcessPoolExecutor
        weights = {f"w{i}": np.full(4, i, np.float32) for i in range(1100)}
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        fa.save(weights, "model", max_shard_size=16)
        first, second = fa.load("model"), fa.load("model", mmap=False)
        handles = [fa.per_worker(int, i) for i in range(1100)]
        with ProcessPoolExecutor(1) as pool:
            assert fa.submit(fa.digest, first, executor=pool).result() == fa.digest(weights)
            assert fa.submit(sum, handles, executor=pool).result() == sum(range(1100))
        fa.save({"w": np.ones(1)}, "model")
        assert fa.digest(first) == fa.digest(second) == fa.digest(weights)
    """
    run_python(code, cwd=tmp_path)


def test_hosts_that_share_no_flock_neither_remove_nor_mix_each_others_saves(tmp_path, monkeypatch):
    code = """
        from float_array.storage import local_locks
        local_locks.try_lock, local_locks._host = lambda _: True, lambda: sys.argv[2] * 8
        for _ in range(25):
            weights = {name: np.full(4, int(sys.argv[2])) for name in "abcd"}
            fa.save(weights, sys.argv[1], max_shard_size=32)
            assert len({x[0].item() for x in fa.load(sys.argv[1]).values()}) == 1
    """
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda host: run_python(code, tmp_path, host), "123"))
    assert len(os.listdir(tmp_path)) == 5


def test_another_hosts_staging_folder_is_removed_only_when_it_is_old(tmp_path):
    fresh, old = (tmp_path / f".float-array-0000000{n}-ffffffff-1.partial" for n in "12")
    fresh.mkdir(), old.mkdir()
    os.utime(old, (0, time.time() - 2 * local_locks._EXPIRY_SECONDS["partial"]))
    fa.save(version(1), tmp_path)
    assert fresh.exists() and not old.exists()


@pytest.mark.parametrize("write", [fa.save, lambda w, at: fa.Channel(at).publish(w).result()])
def test_a_mount_that_cannot_rename_gets_the_url_to_use(tmp_path, monkeypatch, write):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", unsupported)
    monkeypatch.setattr(os, "rename", unsupported)
    with pytest.raises(OSError, match="s3://bucket/name"):
        write(version(1), tmp_path)


def test_a_bucket_mount_is_written_in_order_and_synced_once(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(flat_writer, "is_bucket_mount", lambda _: True)
    monkeypatch.setattr(os, "pwrite", None, raising=False)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size) or fsync(fd))
    fa.save(weights := dict.fromkeys("abc", TABLE.T), tmp_path)
    same_weights(fa.load(tmp_path), weights)
    assert len([size for size in synced if size > 1 << 20]) == 1
