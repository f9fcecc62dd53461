"""Channels in a folder under Windows' rules for files in use, which are stricter than Wine's."""

import errno
import itertools
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import float_array as fa
from float_array.checkpoints.runs import Run
from float_array.cli.main import main
from float_array.storage import local_commit
from float_array.storage.registry import locate
from stress import pauses
from tests.channel.samples import check, publish, weights_of
from tests.platforms import windows_only
from tests.support import ROOT, same_weights

SHARDS = {"max_shard_size": 1000}


class Disk:
    """Denies the deletion of a held file, and the rename of any folder that contains one."""

    def __init__(self):
        self.held, self.unmovable = set(), set()  # inodes
        self.holds_everything = False
        self.calls_left = -1  # at 0, the process is dead

    def hold(self, folder, movable=True):
        inodes = {x.stat().st_ino for x in Path(folder).rglob("*") if x.name != ".channel.json"}
        self.held |= inodes
        self.unmovable |= set() if movable else inodes

    def release(self):
        self.held, self.unmovable = set(), set()

    def call(self, name, real, path, *more, **options):
        if not self.calls_left:
            raise InterruptedError("The writer is dead.")
        self.calls_left -= 1
        if not options and os.path.exists(path) and self._denies(name, Path(path)):
            raise PermissionError(errno.EACCES, "Access is denied", path)
        return real(path, *more, **options)

    def _denies(self, name, path):
        if path.is_file():
            return path.stat().st_ino in (self.held if name == "unlink" else self.unmovable)
        if self.holds_everything and path.name.isdecimal() and (path / ".channel.json").exists():
            return True
        files = (Path(folder, x) for folder, _, names in os.walk(path) for x in names)
        return bool(self.held) and any(x.stat().st_ino in self.held for x in files)


@pytest.fixture
def disk(monkeypatch):
    disk = Disk()
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, partial(disk.call, name, getattr(os, name)))
    monkeypatch.setattr(local_commit, "rename", lambda *paths: os.replace(*paths))  # no retries
    return disk


def visible(run):
    return sorted(x for x in os.listdir(run) if not x.startswith("."))


def assert_no_leftovers(run):
    assert [x for x in os.listdir(run) if x.startswith(".")] == [".versions.json"]


@pytest.mark.parametrize("options", [{}, SHARDS], ids=str)
def test_a_held_version_outlives_pruning_which_frees_its_name(tmp_path, disk, caplog, options):
    publish(channel := fa.Channel(tmp_path, keep=1, **options), 0)
    held = channel.get()
    disk.hold(tmp_path / "0")
    publish(channel, 1, 2)
    assert visible(tmp_path) == ["2"] and check(held) == 0
    del held
    disk.release()
    publish(channel, 3)
    assert_no_leftovers(tmp_path)
    assert not caplog.records


def test_a_held_version_outlives_a_rollback_and_its_number_is_used_again(tmp_path, disk):
    publish(channel := fa.Channel(tmp_path, keep=None), 0, 1, 2)
    held = channel.get(1), channel.get(2)
    disk.hold(tmp_path / "1")
    disk.hold(tmp_path / "2")
    (tmp_path / "2/eval.json").write_text("{}")
    channel.rollback(0)
    assert publish(channel, 11, 12) == [1, 2] and [*map(check, held)] == [1, 2]
    same_weights(fa.load(tmp_path / "2"), weights_of(12))
    assert [x.name for x in tmp_path.glob("2.rolled-back-*/*")] == ["eval.json"]


def test_pruning_leaves_a_file_that_the_user_has_open_in_its_folder(tmp_path, disk):
    publish(channel := fa.Channel(tmp_path, keep=1), 0)
    (tmp_path / "0/logs").mkdir()
    (tmp_path / "0/logs/eval.txt").touch()
    disk.hold(tmp_path / "0/logs", movable=False)
    publish(channel, 1)
    assert channel.versions() == [1] and os.listdir(tmp_path / "0") == ["logs"]
    assert_no_leftovers(tmp_path)


def test_weights_that_another_program_locks_are_deleted_by_a_later_publish(tmp_path, disk, caplog):
    publish(channel := fa.Channel(tmp_path, keep=1), 0)
    disk.hold(tmp_path / "0", movable=False)
    publish(channel, 1, 2)
    assert channel.versions() == [2] and visible(tmp_path) == ["0", "2"] and not caplog.records
    disk.release()
    publish(channel, 3)
    assert visible(tmp_path) == ["3"]
    assert_no_leftovers(tmp_path)


def test_a_rollback_warns_if_another_program_keeps_a_number_taken(tmp_path, disk, caplog):
    publish(channel := fa.Channel(tmp_path), 0, 1)
    disk.hold(tmp_path / "1", movable=False)
    channel.rollback(0)
    assert channel.versions() == [0] and "not free yet" in caplog.text
    disk.release()
    assert publish(channel, 1, version=1) == [1] and check(channel.get()) == 1


@pytest.mark.parametrize("action", ["prune", "rollback"])
def test_a_writer_that_dies_while_it_removes_a_held_version_leaves_no_part_of_one(
    tmp_path, disk, action
):
    removed, remaining = (0, 1) if action == "prune" else (1, 0)
    for steps in itertools.count():
        publish(channel := fa.Channel(run := tmp_path / str(steps), **SHARDS), 0, 1)
        disk.hold(run / str(removed))
        disk.calls_left = steps
        with suppress(OSError):
            channel._backend.tidy(1) if action == "prune" else channel.rollback(0)
        survived, disk.calls_left = disk.calls_left > 0, -1
        assert channel.versions() in ([0, 1], [remaining])
        with suppress(FileNotFoundError, fa.FormatError):
            same_weights(fa.load(run / str(removed)), weights_of(removed))
        channel.rollback(remaining)
        publish(channel := fa.Channel(run, keep=1), remaining + 1, version=remaining + 1)
        assert visible(run) == [str(check(channel.get()))]
        disk.release()
        channel._backend.tidy(1)
        assert_no_leftovers(run)
        if survived:
            break
    assert steps > 8


def test_a_paused_writer_is_stopped_although_its_folder_cannot_be_renamed(tmp_path, disk):
    publish(channel := fa.Channel(tmp_path), 0)
    root = locate(tmp_path)
    with root.store.committer(root.path, Run(root)).removing(is_rollback=False) as removal:
        (trash,) = tmp_path.glob(".*.trash")
        (trash / "open").touch()
        disk.hold(trash, movable=False)
        publish(channel, 1)
        disk.release()
        with pytest.raises(TimeoutError, match="Another writer"):
            removal.remove(0)
        with pytest.raises(TimeoutError, match="Another writer"):
            removal.update_file(".versions.json", lambda _: b"")
    assert channel.versions() == [0, 1]
    assert_no_leftovers(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["publish", "rollback"])
def test_a_writer_that_is_overtaken_while_it_moves_files_harms_nothing(tmp_path, disk, first):
    disk.holds_everything = True
    for request in itertools.count(1, 5):
        if not pauses.channels(str(tmp_path), request, {}, first, "rollback, publish, publish"):
            break
    assert request > 10


@windows_only("stress/channels.py kills publishers on Linux")
def test_a_killed_publisher_leaves_whole_versions_while_another_process_maps_them(tmp_path):
    code = """if True:
        import itertools, sys
        import float_array as fa
        from tests.channel.samples import publish
        channel = fa.Channel(sys.argv[1], keep=1, max_shard_size=1000)
        for number in itertools.count(channel.versions()[-1] + 1):
            print(*publish(channel, number), flush=True)
    """
    publish(channel := fa.Channel(tmp_path, keep=1), 0)
    rng, held = random.Random(0), []
    for _ in range(5):
        held.append(channel.get())
        command = [sys.executable, "-c", code, tmp_path]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as publisher:
            published = int(publisher.stdout.readline())
            held.append(channel.get())
            time.sleep(rng.random() / 5)
            publisher.kill()
        assert max(check(channel.get(n)) for n in channel.versions()) >= published
    assert [*map(check, held)] == sorted(x.number for x in held)
    held.clear()
    number = channel.versions()[-1]
    assert publish(channel, number + 1) == [number + 1] and visible(tmp_path) == [str(number + 1)]
    assert_no_leftovers(tmp_path)


def test_latest_works_where_no_symlink_can_be_switched(tmp_path, disk, monkeypatch):
    def mirror():
        assert main(["mirror", "run", "copy", "--once", "--keep", "1"]) == 0

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("float_array.channel.mirror._ROLLBACK_WAIT_SECONDS", 0)
    publish(channel := fa.Channel("run", keep=None), 0)
    mirror()  # with a symlink, if this system has them
    monkeypatch.setattr(local_commit, "CAN_SWITCH_SYMLINKS", False)
    publish(channel, 1)
    mirror()
    assert visible("copy") == ["1"] and Path("copy/.latest").read_text() == "1"
    held = fa.load("copy/latest")
    same_weights(fa.load("copy/latest/model.safetensors"), weights_of(1))
    assert not held.is_stale() and main(["verify", "copy/latest"]) == 0
    disk.hold("copy/1")
    channel.rollback(0)
    mirror()
    same_weights(fa.load(Path("copy", "latest")), weights_of(0))
    same_weights(held, weights_of(1))
    assert held.is_stale() and visible("copy") == ["0"]
    with pytest.raises(FileNotFoundError):
        fa.load("run/latest")


@pytest.mark.parametrize("has_symlinks", sorted({False, local_commit.CAN_SWITCH_SYMLINKS}))
def test_a_mirror_never_replaces_or_deletes_a_users_hidden_file_called_latest(
    tmp_path, monkeypatch, capsys, has_symlinks
):
    monkeypatch.setattr(local_commit, "CAN_SWITCH_SYMLINKS", has_symlinks)
    publish(fa.Channel(run := tmp_path / "run"), 0)
    (copy := tmp_path / "copy").mkdir()
    (copy / ".latest").write_text("global_step5")
    status = main(["mirror", str(run), str(copy), "--once"])
    assert (copy / ".latest").read_text() == "global_step5"
    assert status == 0 if has_symlinks else "no mirror made" in capsys.readouterr().err


def test_a_rollback_stops_a_publish_whose_last_rename_a_scanner_delays(tmp_path, disk, monkeypatch):
    def outlasting_the_scanner(*paths):
        disk.release()
        os.replace(*paths)

    def delayed_rename(staging, final):
        disk.hold(staging)
        monkeypatch.setattr(local_commit, "rename", outlasting_the_scanner)
        fa.Channel(tmp_path).rollback(0)
        outlasting_the_scanner(staging, final)

    publish(channel := fa.Channel(tmp_path), 0, 1)
    monkeypatch.setattr(local_commit, "_rename_to_free_name", delayed_rename)
    with pytest.raises(TimeoutError, match="Another writer"):
        publish(channel, 2)
    assert channel.versions() == [0]
