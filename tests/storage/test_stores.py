"""The contracts of `Store`, `Draft` and `Format`, over all their kinds."""

import itertools
import os

import pytest

import float_array as fa
from float_array.formats.registry import FORMATS, format_of
from float_array.storage.file import MemoryFile
from float_array.storage.registry import STORES, locate
from float_array.storage.store import Location
from float_array.storage.writable import CopyWriter
from tests.checkpoints.samples import version
from tests.storage.toys import TOY, Bucket
from tests.support import same_weights


@pytest.fixture(params=["local", "toy", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path, monkeypatch):
    bucket = Bucket()
    monkeypatch.setitem(STORES, "toy", lambda url: Location(bucket, url))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    FORMATS.append(TOY)
    places = {"local": tmp_path, "toy": "toy://bucket/run"}
    yield locate(places.get(request.param) or request.getfixturevalue("bucket"))
    FORMATS.remove(TOY)


def put(folder, name, content):
    with folder.store.transaction(folder.path) as draft:
        draft.write(name, CopyWriter(MemoryFile(content)))
        draft.publish(name)


def test_a_store_lists_opens_and_removes_and_what_is_open_keeps_its_version(root):
    put(root, "a", b"old")
    put(root.child("inner"), "b", b"")
    store, path = place = root.child("a")
    assert sorted(store.names(root.path)) == ["a", "inner/"] and store.names(path) is None
    old = place.open()
    assert old.version == store.version(path) and old.open_sibling("inner/b").size == 0
    put(root, "a", b"newer")
    assert old.version != store.version(path)
    assert (old.head(9), place.read()) == (b"old", b"newer")
    store.remove(path, path)
    assert not place.exists()
    with pytest.raises(FileNotFoundError):
        place.open()


def test_a_draft_shows_and_leaves_nothing_that_it_did_not_publish(root):
    put(root, "a", b"old")
    with root.store.transaction(root.path) as draft:
        for name in "ab":
            draft.write(name, CopyWriter(MemoryFile(b"new")))
        assert not root.child("b").exists()
    assert root.store.names(root.path) == ["a"] and root.child("a").read() == b"old"


@pytest.mark.parametrize("row", [row for row in (*FORMATS, TOY) if row.write], ids=lambda r: r.name)
def test_each_format_goes_to_each_store_by_its_suffix_and_is_known_by_its_content(row, root):
    place = root.child("w" + row.suffixes[0])
    fa.save(version(1), place.path)
    assert row.name in (format_of(place.open()).name, "torch")  # which may be a zip, as npz is
    weights = fa.load(root.path)
    same_weights(weights, version(1))
    put(root, "renamed.data", place.read())
    same_weights(fa.load(root.child("renamed.data").path), version(1))
    assert not weights.is_stale()
    fa.save(version(2), place.path)
    assert weights.is_stale()


def test_errors_name_the_formats_of_the_table(root):
    put(root, "a.data", b"neither this nor that")
    with pytest.raises(fa.FormatError, match="GGUF, delta or toy file"):
        fa.load(root.child("a.data").path)
    with pytest.raises(fa.FormatError, match=r"\.npz or \.toy"):
        fa.save(version(1), root.child("a.onnx").path)


def test_a_model_goes_to_a_store_and_back_with_its_side_files_and_the_same_bytes(root, tmp_path):
    first, last, there = tmp_path / "first", tmp_path / "last", root.child("there").path
    fa.save(version(1), first, max_shard_size=128)
    (first / "config.json").write_text("{}")
    fa.save(fa.load(first), there, max_shard_size=128, side_files_from=first)
    fa.save(fa.load(there), last, max_shard_size=128, side_files_from=there)
    assert sorted(os.listdir(last)) == sorted(os.listdir(first))
    for file in first.iterdir():
        assert root.child(f"there/{file.name}").read() == file.read_bytes()


@pytest.mark.parametrize("root", ["local", "toy"], indirect=True)  # stress/kills.py has S3
@pytest.mark.parametrize(("before", "after"), list(itertools.product([None, 128], [None, 128, 64])))
def test_a_save_that_dies_at_any_change_of_a_name_leaves_a_whole_version(
    before, after, root, monkeypatch
):
    left, outcomes = [-1], []

    def dying(real):
        def call(*args, **options):
            if not left[0]:
                raise InterruptedError("It is dead, and so cleans nothing up.")
            left[0] -= 1
            return real(*args, **options)

        return call

    for owner, names in (os, ["link", "replace", "unlink"]), (Bucket, ["put", "remove"]):
        for name in names:
            monkeypatch.setattr(owner, name, dying(getattr(owner, name)))
    for steps in itertools.count():
        left[0] = -1
        fa.save(version(1), root.path, max_shard_size=before)
        assert len(root.store.names(root.path)) == (3 if before else 1)
        left[0] = steps
        try:
            fa.save(version(2), root.path, max_shard_size=after)
            break
        except InterruptedError:
            outcomes.append(int(fa.load(root.path)["h.0.w"][0]) // 100)
            same_weights(fa.load(root.path), version(outcomes[-1]))
    assert outcomes == sorted(outcomes) and outcomes[0] == 1
    same_weights(fa.load(root.path), version(2))
