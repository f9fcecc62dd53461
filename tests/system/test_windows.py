"""What saving and loading have to do differently on Windows."""

import contextlib
import itertools
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import float_array as fa
from float_array import system
from float_array.storage.local_locks import owned_name
from float_array.storage.mmap import Descriptor, ProcFd
from float_array.storage.shm.segment import Segment
from tests.platforms import WINDOWS, windows_only
from tests.support import same_weights

pytestmark = windows_only("tests its file system")

if WINDOWS:
    from float_array.system import windows


def weights(value):
    return {name: np.full(2000, value, np.float32) for name in "abc"}


def mapped(path):
    held = fa.load(path)
    assert all(x.data() is not None for x in held.values())
    return held


@pytest.mark.parametrize(("before", "after"), [*itertools.product([None, 8000], repeat=2)])
def test_a_save_replaces_its_own_mapped_source(tmp_path, before, after):
    fa.save(weights(0), tmp_path, max_shard_size=before)
    held = []
    for value in (1, 2, 3):
        held.append(mapped(tmp_path))
        fa.save({n: x + 1 for n, x in held[-1].items()}, tmp_path, max_shard_size=after)
        same_weights(fa.load(tmp_path), weights(value))
    for value, old in enumerate(held):
        same_weights(old, weights(value))
        assert old.is_stale()


@pytest.mark.parametrize("name", ["model.safetensors", "other.safetensors"])
@pytest.mark.parametrize("renames", [0, 1, 2, 3, 4])
def test_a_crash_after_any_rename_leaves_a_whole_file(tmp_path, monkeypatch, renames, name):
    path, real, done = tmp_path / name, os.replace, []
    fa.save(weights(0), path)
    held = mapped(path)

    def replace(source, target):
        if len(done) == renames:
            raise SystemError("crashed")  # and so does each attempt to clean up
        done.append(real(source, target))

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(os, "replace", replace)
        fa.save(weights(1), path)
        assert renames == 4
        raise SystemError("no crash")
    assert path.exists() == (renames != 2)
    for source in (path, tmp_path):
        same_weights(fa.load(source), weights(int(renames > 2)))
    del held
    fa.save(weights(2), tmp_path / "third.npz")
    assert sorted(os.listdir(tmp_path)) == [name, "third.npz"]
    same_weights(fa.load(path), weights(int(renames > 2)))


@pytest.mark.parametrize("left", ["old", "new"])
def test_a_file_that_was_deleted_after_a_crash_does_not_come_back(tmp_path, left):
    fa.save(weights(0), tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / f".model.safetensors.float-array-{left}")
    with pytest.raises(FileNotFoundError):
        fa.load(tmp_path)


def test_a_file_that_another_program_holds_is_named_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_RETRY_SECONDS", 0.05)
    fa.save(weights(0), tmp_path)
    with (
        open(tmp_path / "model.safetensors", "rb"),
        pytest.raises(PermissionError, match=r"Another program has.*model\.safetensors"),
    ):
        fa.save(weights(1), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    same_weights(fa.load(tmp_path), weights(0))


def test_a_save_outlasts_a_scanner_that_denies_each_rename_twice(tmp_path, monkeypatch):
    fa.save(weights(0), tmp_path, max_shard_size=8000)
    calls, real = itertools.count(1), os.replace

    def replace(*paths):
        if next(calls) % 3:
            raise PermissionError(13, "in use")
        real(*paths)

    monkeypatch.setattr(os, "replace", replace)
    fa.save(weights(1), tmp_path, max_shard_size=8000)
    same_weights(fa.load(tmp_path), weights(1))
    assert len(os.listdir(tmp_path)) == 4


def test_a_mapped_file_that_cannot_be_deleted_frees_its_name_and_goes_later(tmp_path, monkeypatch):
    fa.save(weights(0), tmp_path, max_shard_size=8000)
    with monkeypatch.context() as patch:
        patch.setattr(windows, "_delete_when_possible", lambda _: None)
        fa.save(weights(1), tmp_path)
    assert system.list_folder(str(tmp_path)) == ["model.safetensors"] != os.listdir(tmp_path)
    fa.save(weights(2), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.fixture
def path_limit(monkeypatch):
    """Fail for a long path without the prefix, as Windows does by default and Wine does not."""

    def limited(real):
        def call(*args, **keywords):
            for path in (os.fspath(x) for x in args[:2] if isinstance(x, str | Path)):
                if len(os.path.abspath(path)) >= 248 and not path.startswith("\\\\?\\"):
                    raise FileNotFoundError(2, "The path is too long", path)
                assert not (path.startswith("\\\\?\\") and "/" in path)
            return real(*args, **keywords)

        return call

    for name in [
        "stat",
        "lstat",
        "mkdir",
        "rmdir",
        "unlink",
        "replace",
        "rename",
        "link",
        "listdir",
        "scandir",
        "utime",
    ]:
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    monkeypatch.setattr(os.path, "isdir", limited(os.path.isdir))


@pytest.mark.usefixtures("path_limit")
@pytest.mark.parametrize("prefix", ["", "\\\\?\\"])
def test_paths_longer_than_260_characters_work(tmp_path, prefix):
    folder = prefix + str(tmp_path.joinpath(*["a folder with a long name é" * 2] * 6))
    held = []
    for value, size in enumerate([None, None, 8000, 8000, None]):
        fa.save(weights(value), folder, max_shard_size=size, config={"step": value})
        held.append(mapped(folder))
        same_weights(held[-1], weights(value))
    fa.save(held[0], folder + " 2", side_files_from=folder)
    assert fa.load(folder + " 2").config == {"step": 4}
    for value in (0, 1, 2):
        fa.Channel(folder + " run", keep=1).publish(weights(value)).result()
        same_weights(mapped(folder + " run"), weights(value))
    shutil.rmtree("\\\\?\\" + str(tmp_path), ignore_errors=True)


@pytest.mark.usefixtures("path_limit")
def test_a_channel_in_a_short_folder_prunes_a_file_with_a_long_name(tmp_path):
    (source := tmp_path / "source").mkdir()
    os.close(system.open_file(source / ("n" * 200 + ".txt"), os.O_WRONLY | os.O_CREAT))
    channel = fa.Channel(tmp_path / "run", keep=1)
    for value in (0, 1):
        channel.publish(weights(value), side_files_from=source).result()
    assert [x for x in os.listdir(tmp_path / "run") if x != ".versions.json"] == ["1"]
    shutil.rmtree("\\\\?\\" + str(tmp_path), ignore_errors=True)


def test_every_spelling_of_a_path_is_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "Models" / "A b.safetensors"
    text = str(path)
    spellings = [text, text.lower(), text.upper(), path.as_posix(), path.as_uri(), text[2:]]
    spellings += [r".\models\a B.safetensors", text[:2] + r"models\A b.safetensors"]
    for value, spelling in enumerate(spellings):
        fa.save(weights(value), spelling)
        for other in spellings:
            same_weights(fa.load(other), weights(value))
    assert len(os.listdir(path.parent)) == 1


def test_shards_that_differ_only_in_case_are_replaced(tmp_path):
    fa.save(weights(0), tmp_path / "Best.safetensors", max_shard_size=8000)
    fa.save(weights(1), tmp_path / "best.safetensors", max_shard_size=8000)
    same_weights(fa.load(tmp_path / "Best.safetensors"), weights(1))
    assert len(os.listdir(tmp_path)) == 4
    fa.save(weights(2), tmp_path / "BEST.safetensors", max_shard_size=1 << 20)
    assert os.listdir(tmp_path) == ["BEST.safetensors"]


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt"])
def test_tensor_names_keep_their_case_and_their_backslashes(tmp_path, suffix):
    names = ["w", "W", "a\\b", "a/b", "NUL", "c:d"]
    tensors = {name: np.full(2, i, np.float32) for i, name in enumerate(names)}
    fa.save(tensors, tmp_path / f"x.{suffix}")
    same_weights(fa.load(tmp_path / f"x.{suffix}"), tensors)


@pytest.mark.parametrize("name", ["at 12:30.safetensors", "what?/x.npz", "aux.safetensors"])
def test_a_name_that_windows_forbids_is_refused(tmp_path, name):
    with pytest.raises(fa.FormatError, match="does not allow"):
        fa.save(weights(0), f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_a_drive_that_does_not_exist_is_an_error():
    assert not os.path.exists("Q:\\")
    with pytest.raises(FileNotFoundError, match="Q:"):
        fa.save(weights(0), r"Q:\models\a.safetensors")


@pytest.mark.parametrize("shard", [r"..\x", r"a\..\..\x", "C:x", r"\x", "/x", "x:stream", "NUL"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, shard):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(fa.FormatError, match="outside its own folder"):
        fa.load(tmp_path)


def test_a_url_that_went_through_pathlib_is_explained():
    with pytest.raises(fa.FormatError, match=re.escape("or a string that starts with")):
        fa.load(Path("s3://bucket/model"))


def test_reading_a_file_object_leaves_its_position_alone(tmp_path):
    fa.save(weights(0), path := tmp_path / "x.safetensors")
    with open(path, "rb", buffering=0) as stream:
        loaded = fa.load(stream)
        stream.seek(3)
        same_weights(loaded, weights(0))
        assert stream.tell() == 3


def test_a_folder_lock_excludes_others_until_it_is_closed(tmp_path):
    first, second = (system.open_folder(x) for x in (str(tmp_path), str(tmp_path).upper()))
    assert system.try_lock(first) and not system.try_lock(second)
    os.close(first)
    assert system.try_lock(second)
    os.close(second)


def test_a_writer_that_stopped_during_a_replacement_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_LOCK_SECONDS", 0.05)
    with windows._replacement_lock(str(tmp_path)), pytest.raises(TimeoutError, match="stopped"):
        fa.save(weights(0), tmp_path)
    assert not os.listdir(tmp_path)


def test_a_dead_writers_files_are_removed_although_its_process_id_was_reused(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        name = owned_name("0" * 8, "partial").replace(f"-{os.getpid()}.", f"-{other.pid}.")
        (folder := tmp_path / name).mkdir()
        os.utime(folder, (time.time() + 1,) * 2)
        fa.save(weights(0), tmp_path)
        assert folder.exists()
        os.utime(folder, (time.time() - 600,) * 2)  # before the other process started
        fa.save(weights(0), tmp_path)
        assert not folder.exists()
        other.communicate(b"\n")


def test_a_dead_writers_folder_is_removed_while_a_reader_maps_a_link_to_its_file(tmp_path):
    fa.save(weights(0), tmp_path)
    (folder := tmp_path / owned_name("0" * 8, "partial")).mkdir()
    os.link(tmp_path / "model.safetensors", folder / "staged")
    held = mapped(tmp_path)
    fa.save(weights(1), tmp_path)
    assert not folder.exists()
    same_weights(held, weights(0))


def test_long_network_paths_get_their_own_prefix():
    plain = r"\\server\share" + "\\folder" * 40
    assert system.long_path(plain) == "\\\\?\\UNC" + plain[1:]
    assert system.long_path(system.long_path(plain) + "/x") == "\\\\?\\UNC" + plain[1:] + "\\x"


def test_a_scanner_that_holds_the_old_index_does_not_destroy_the_checkpoint(tmp_path, monkeypatch):
    def replace(source, target):
        is_held = source.endswith(".json.float-array-old")
        if is_held or (target.endswith(".index.json") and os.path.exists(target)):
            raise PermissionError(13, "in use")
        real(source, target)

    fa.save(weights(0), tmp_path, max_shard_size=8000)
    real = os.replace
    monkeypatch.setattr(windows, "_RETRY_SECONDS", 0.01)
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="Another program"):
        patch.setattr(os, "replace", replace)
        fa.save(weights(1), tmp_path, max_shard_size=8000)
    same_weights(fa.load(tmp_path), weights(1))
    fa.save(weights(2), tmp_path, max_shard_size=8000)
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("seen", ["old", "new"])
def test_a_listing_that_overlaps_a_replacement_has_the_file(tmp_path, monkeypatch, seen):
    for name in ("x", hidden := f".x.float-array-{seen}"):
        (tmp_path / name).touch()
    entries = [x for x in os.scandir(tmp_path) if x.name == hidden]
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: contextlib.nullcontext(entries))
        assert system.list_folder(str(tmp_path)) == ["x"]


def with_fields(function, **changed):
    """Return a version of `os.fstat` whose results have other values in some fields."""

    def call(*args, **keywords):
        status = function(*args, **keywords)
        fields = {x: getattr(status, x) for x in dir(status) if x.startswith("st_")}
        return SimpleNamespace(**fields | {x: change(fields[x]) for x, change in changed.items()})

    return call


def test_files_and_locks_are_identified_when_python_reports_wider_devices(tmp_path, monkeypatch):
    fa.save(weights(0), tmp_path)
    first, second = (Descriptor(system.open_folder(str(tmp_path))) for _ in range(2))
    assert system.try_lock(first.fd)
    monkeypatch.setattr(os, "fstat", with_fields(os.fstat, st_dev=lambda x: x + (7 << 32)))
    assert not system.try_lock(second.fd)
    assert not fa.load(tmp_path).is_stale()


def test_a_dead_writers_lock_is_removed_on_a_disk_without_inodes(tmp_path, monkeypatch):
    (lock := tmp_path / ".float-array-01234567.lock").mkdir()
    os.utime(lock, (1e9, 1e9))
    monkeypatch.setattr(os, "fstat", with_fields(os.fstat, st_ino=lambda _: 0))
    fa.save(weights(0), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_workers_can_tell_apart_two_files_with_the_same_handle_inode_and_size(tmp_path):
    (path := tmp_path / "x").write_bytes(b"abc")
    before = ProcFd.of(file := Descriptor(system.open_file(path, os.O_RDONLY)))
    os.utime(path, (1e9, 1e9))
    assert ProcFd.of(file) != before


def test_shared_memory_is_not_written_to_disk_while_there_is_room(monkeypatch):
    calls, create = [], windows._create_file
    monkeypatch.setattr(windows, "_create_file", lambda *x: calls.append(x) or create(*x))
    Segment.create().close()
    ((path, *_, attributes, _),) = calls
    assert attributes & stat.FILE_ATTRIBUTE_TEMPORARY and not os.path.exists(path)


def test_two_users_can_send_the_same_file_to_their_workers(tmp_path, monkeypatch):
    def deny(*_):
        raise PermissionError(13, "another user has created the event")

    (path := tmp_path / "x").write_bytes(b"abc")
    file = Descriptor(system.open_file(path, os.O_RDONLY))
    monkeypatch.setattr("float_array.system.shm.windows._create_event", deny)
    assert Segment.attach(ProcFd.of(file)).tobytes() == b"abc"


def test_a_save_ignores_a_hidden_folder_that_vanishes_while_it_is_listed(tmp_path, monkeypatch):
    def scandir(path):
        if path != str(hidden):
            return real(path)
        hidden.rmdir()
        raise OSError(0, "Invalid name", path, 123)

    (hidden := tmp_path / ".float-array-01234567.partial").mkdir()
    real = os.scandir
    monkeypatch.setattr(os, "scandir", scandir)
    fa.save(weights(0), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
