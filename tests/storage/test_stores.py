"""The contracts of `Store`, `Transaction`, `Committer` and `Format`, on all implementations."""

import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import float_array as fa
from float_array.channel.mirror import OnlyChannelFormats
from float_array.checkpoints.runs import CheckedStore, Manifest, Run
from float_array.formats.registry import FORMATS, format_of
from float_array.storage.file import MemoryFile
from float_array.storage.fileobj import StreamStore
from float_array.storage.registry import locate
from float_array.storage.store import MANIFEST, Location, NewVersion, VersionFiles
from float_array.storage.writable import CopyWriter
from tests.checkpoints.samples import version
from tests.storage import test_huggingface
from tests.storage.kinds import kinds_of
from tests.storage.toys import TOY, Bucket, LockingBucket, register
from tests.support import ROOT, run_python, same_weights

hub = test_huggingface.hub
SLOW = pytest.mark.slow

# The stores that the `root` fixture makes, which can be both read and written.
WRITABLE = {
    "local": "LocalStore",
    "toy": "Bucket",
    "locking toy": "LockingBucket",
    "s3": "BucketStore",
}
WITH_CHANNELS = ["local", "locking toy", pytest.param("s3", marks=SLOW)]
NO_CHECKSUMS = Manifest({}, 0, None, None, False, "", None, None, None, {}, None)
# How each of these read-only stores is opened on the files of a bucket.
READERS = {
    "HttpStore": lambda url, server: locate(url.replace("s3:/", server.endpoint)),
    "CachedListing": lambda url, _: Location(locate(url).store.cached_listing(url), url),
    "DownloadCacheStore": lambda url, _: locate(url, download=True),
    "CheckedStore": lambda url, _: Location(CheckedStore(*locate(url), NO_CHECKSUMS), url),
    "OnlyChannelFormats": lambda url, _: Location(OnlyChannelFormats(locate(url).store), url),
}
HUB_READERS = {"HubStore": None, "HubRangeStore": False}  # with the value of `download` for each
SERVED = {"ServedStore", "DownloadStore"}  # they hold only runs: see tests/channel/http
BASE_CLASSES = {"StoreWrapper", "RemoteStore", "LockingStore"}


def test_every_kind_of_store_has_a_fixture():
    tested = {*WRITABLE.values(), *READERS, *HUB_READERS, "StreamStore", *SERVED}
    assert kinds_of("Store") - BASE_CLASSES == tested - {"Bucket", "LockingBucket"}


@pytest.fixture(params=["toy", *WITH_CHANNELS])
def root(request, tmp_path, monkeypatch):
    url = register(Bucket() if request.param == "toy" else LockingBucket(), monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    paths = {"local": tmp_path, "toy": url, "locking toy": url}
    folder = locate(paths.get(request.param) or request.getfixturevalue("bucket"))
    assert type(folder.store).__name__ == WRITABLE[request.param]
    FORMATS.append(TOY)
    yield folder
    FORMATS.remove(TOY)


def put(folder, name, content):
    with folder.store.transaction(folder.path) as transaction:
        transaction.write(name, CopyWriter(MemoryFile(content)))
        transaction.publish(name)


FILES = {"a.txt": b"first", "inner/b.txt": b"second"}


def check_reading(folder):
    """Check the methods that every readable store has, on a folder that holds `FILES`."""
    store = folder.store
    for name, content in FILES.items():
        file = folder.child(name).open()
        assert (file.size, file.head(99)) == (len(content), content)
        assert file.version == store.version(folder.child(name).path) is not None
    assert folder.child("a.txt").open().open_sibling("inner/b.txt").read(1, 2) == b"ec"
    if type(store).__name__ != "HttpStore":  # HTTP has no listing
        assert sorted(store.names(folder.path)) == ["a.txt", "inner/"]
    assert not folder.child("absent.txt").exists()
    with pytest.raises(FileNotFoundError):
        folder.child("absent.txt").open()


def fill(folder):
    for path, content in FILES.items():
        inner, name = os.path.split(path)
        put(folder.child(inner) if inner else folder, name, content)


def test_a_writable_store_reads_what_it_wrote(root):
    fill(root)
    check_reading(root)


@SLOW
@pytest.mark.parametrize("kind", READERS)
def test_a_read_only_store_reads_and_refuses_writes(kind, server, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fill(locate(bucket))
    folder = READERS[kind](bucket, server)
    assert type(folder.store).__name__ == kind
    check_reading(folder)
    with pytest.raises(fa.FormatError, match="can only be read"):
        put(folder, "a.txt", b"")
    with pytest.raises(fa.FormatError, match="cannot hold a channel"):
        folder.store.committer(folder.path, Run(folder))


@SLOW
def test_the_stores_of_the_hub_read(hub):
    fill(locate(hub.root / "files" / test_huggingface.COMMITS["main"]))
    code = """
        from tests.storage.test_stores import HUB_READERS, check_reading, locate
        for kind, download in HUB_READERS.items():
            folder = locate("hf://us/files", download=download)
            assert type(folder.store).__name__ == kind
            check_reading(folder)
    """
    run_python(code, cwd=ROOT, env=test_huggingface.environment(hub))


def test_a_stream_store_writes_one_file_and_lists_none():
    put(folder := Location(StreamStore(stream := io.BytesIO()), ""), "a", b"content")
    assert stream.getvalue() == b"content"
    assert folder.store.names("") is None and not folder.child("a").exists()


def test_a_store_lists_opens_and_removes_and_an_open_file_keeps_its_version(root):
    put(root, "a", b"old")
    put(root.child("inner"), "b", b"")
    store, path = location = root.child("a")
    assert sorted(store.names(root.path)) == ["a", "inner/"] and store.names(path) is None
    old = location.open()
    assert old.version == store.version(path) and old.open_sibling("inner/b").size == 0
    put(root, "a", b"newer")
    assert old.version != store.version(path)
    assert (old.head(9), location.read()) == (b"old", b"newer")
    store.remove(path, path)
    assert not location.exists()
    with pytest.raises(FileNotFoundError):
        location.open()


def test_a_transaction_discards_the_files_that_it_did_not_publish(root):
    put(root, "a", b"old")
    with root.store.transaction(root.path) as transaction:
        for name in "ab":
            transaction.write(name, CopyWriter(MemoryFile(b"new")))
        assert not root.child("b").exists()
    assert root.store.names(root.path) == ["a"] and root.child("a").read() == b"old"


@pytest.mark.parametrize("row", [row for row in (*FORMATS, TOY) if row.write], ids=lambda r: r.name)
def test_each_format_is_saved_to_each_store_by_its_suffix_and_detected_by_its_content(row, root):
    location = root.child("w" + row.suffixes[0])
    fa.save(version(1), location.path)
    assert row.name in (format_of(location.open()).name, "torch")  # which may be a zip, as npz is
    weights = fa.load(root.path)
    same_weights(weights, version(1))
    put(root, "renamed.data", location.read())
    same_weights(fa.load(root.child("renamed.data").path), version(1))
    assert not weights.is_stale()
    fa.save(version(2), location.path)
    assert weights.is_stale()


def test_errors_name_the_formats_of_the_table(root):
    put(root, "a.data", b"neither this nor that")
    with pytest.raises(fa.FormatError, match="GGUF, delta or toy file"):
        fa.load(root.child("a.data").path)
    with pytest.raises(fa.FormatError, match=r"\.npz or \.toy"):
        fa.save(version(1), root.child("a.onnx").path)


def test_a_model_is_copied_to_a_store_and_back_with_its_side_files_and_the_same_bytes(
    root, tmp_path
):
    first, last, there = tmp_path / "first", tmp_path / "last", root.child("there").path
    fa.save(version(1), first, max_shard_size=128)
    (first / "config.json").write_text("{}")
    fa.save(fa.load(first), there, max_shard_size=128, side_files_from=first)
    fa.save(fa.load(there), last, max_shard_size=128, side_files_from=there)
    assert sorted(os.listdir(last)) == sorted(os.listdir(first))
    for file in first.iterdir():
        assert root.child(f"there/{file.name}").read() == file.read_bytes()


def die_after(monkeypatch):
    """Return a list whose item is the number of changes to allow. All later changes raise."""
    allowed = [-1]

    def dying(real):
        def call(*args, **options):
            if not allowed[0]:
                raise InterruptedError("The writer is dead, so it cleans nothing up.")
            allowed[0] -= 1
            return real(*args, **options)

        return call

    for owner, names in (os, ["link", "replace", "rename", "unlink"]), (Bucket, ["put", "remove"]):
        for name in names:
            monkeypatch.setattr(owner, name, dying(getattr(owner, name)))
    return allowed


@pytest.mark.parametrize("root", ["local", "toy"], indirect=True)  # stress/kills.py covers S3
@pytest.mark.parametrize(("before", "after"), list(itertools.product([None, 128], [None, 128, 64])))
def test_a_save_that_dies_at_any_change_of_a_name_leaves_a_whole_version(
    before, after, root, monkeypatch
):
    allowed, outcomes = die_after(monkeypatch), []
    for steps in itertools.count():
        allowed[0] = -1
        fa.save(version(1), root.path, max_shard_size=before)
        assert len(root.store.names(root.path)) == (3 if before else 1)
        allowed[0] = steps
        try:
            fa.save(version(2), root.path, max_shard_size=after)
            break
        except InterruptedError:
            outcomes.append(int(fa.load(root.path)["h.0.w"][0]) // 100)
            same_weights(fa.load(root.path), version(outcomes[-1]))
    assert outcomes == sorted(outcomes) and outcomes[0] == 1
    same_weights(fa.load(root.path), version(2))


def commit(root, number, content):
    """Commit a folder with one file, with no check beforehand that its number is free."""
    fields = NO_CHECKSUMS._replace(files={"a": len(content)}, entry="a", id=os.urandom(8).hex())
    files = VersionFiles({"a": CopyWriter(MemoryFile(content))}, fields.encoded)
    new = NewVersion(number, fields.id, None, lambda tag: files, lambda: None)
    root.store.committer(root.path, Run(root)).commit(new)


@pytest.mark.parametrize("root", WITH_CHANNELS, indirect=True)
def test_a_folder_is_committed_only_if_its_name_is_free_and_can_be_removed(root):
    commit(root, 3, b"first")
    put(root.child("4"), "notes", b"a user's file")
    for number in (3, 4):
        with pytest.raises(FileExistsError, match=f"Version {number} cannot be published"):
            commit(root, number, b"second")
    assert Run(root).numbers() == [3] and root.child("3/a").read() == b"first"
    assert sorted(root.store.names(root.child("3").path)) == [MANIFEST, "a"]
    commit(root, 5, b"third")
    with root.store.committer(root.path, Run(root)).removing(is_rollback=False) as removal:
        removal.remove(3)
    assert sorted(root.store.names(root.path)) == ["4/", "5/"]


@pytest.mark.parametrize("root", WITH_CHANNELS, indirect=True)
def test_only_one_of_several_writers_commits_a_folder(root):
    def attempt(content):
        with suppress(FileExistsError):
            commit(root, 0, content)
            return content

    with ThreadPoolExecutor(3) as threads:
        winners = [*filter(None, threads.map(attempt, [b"x", b"y", b"z"]))]
    assert winners == [root.child("0/a").read()]


@pytest.mark.parametrize("root", WITH_CHANNELS[:2], indirect=True)  # stress/pauses.py covers S3
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 128}], ids=str)
def test_a_publisher_that_dies_at_any_step_leaves_whole_versions_and_the_next_cleans_up(
    root, options, monkeypatch
):
    allowed = die_after(monkeypatch)
    for steps in itertools.count():
        run = root.child(f"run-{steps}")
        fa.Channel(run.path, **options).publish(version(0)).result()
        allowed[0] = steps
        with suppress(OSError):
            fa.Channel(run.path, keep=1, **options).publish(version(1)).result()
        survived, allowed[0] = allowed[0] > 0, -1
        channel = fa.Channel(run.path, keep=1, **options)
        assert channel.versions() in ([0], [0, 1], [1])
        for number in channel.versions():
            same_weights(channel.get(number).weights, version(number))
        number = channel.publish(version(2)).result()
        same_weights(channel.get().weights, version(2))
        assert sorted(root.store.names(run.path)) == [".versions.json", f"{number}/"]
        if survived:
            break
