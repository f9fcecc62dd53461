"""A run's checkpoints: what is kept, what is damaged, rollbacks, and runs as sources."""

import json
import os
import re
import shutil
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.storage import local_file
from tests.channel.samples import check, in_memory, marked, publish, weights_of
from tests.platforms import posix_only
from tests.storage.toys import LockingBucket, register
from tests.support import PATIENCE, same_weights


@pytest.fixture(params=["folder", "outside store", pytest.param("bucket", marks=pytest.mark.slow)])
def location(request, tmp_path, monkeypatch):
    paths = {
        "folder": str(tmp_path / "run"),
        "outside store": register(LockingBucket(), monkeypatch),
    }
    return paths.get(request.param) or request.getfixturevalue("bucket")


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x40
    path.write_bytes(content)


def as_legacy_format(run):
    for path in run.glob("*/.channel.json"):
        fields = json.loads(path.read_bytes())
        path.write_text(
            json.dumps({k: fields[k] for k in ("files", "nbytes", "pin", "base", "deltas")})
        )


@pytest.mark.parametrize(("keep", "kept"), [(None, [0, 1, 2, 3, 4]), (3, [2, 3, 4]), (..., [3, 4])])
def test_a_resumed_run_keeps_what_it_was_last_published_with(location, keep, kept):
    publish(fa.Channel(location, keep=keep), 0, 1, 2, 3)
    publish(resumed := fa.Channel(location), 4)
    assert resumed.versions() == kept


def test_a_run_that_records_no_keep_loses_nothing_until_it_is_given_one(tmp_path):
    publish(fa.Channel(tmp_path, keep=None, deltas=True), 0, 1, 2)
    as_legacy_format(tmp_path)
    publish(resumed := fa.Channel(tmp_path), 3, 4)
    assert [check(resumed.get(n)) for n in resumed.versions()] == [0, 1, 2, 3, 4]
    assert main(["verify", str(tmp_path)]) == 0
    publish(fa.Channel(tmp_path, keep=1), 5)
    assert sorted(os.listdir(tmp_path)) == [".versions.json", "5"]


@posix_only("symlinks")
def test_pruning_removes_a_link_and_not_the_run_behind_it(tmp_path):
    publish(fa.Channel(tmp_path / "old"), 0)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/0").symlink_to(tmp_path / "old/0")
    publish(fa.Channel(tmp_path / "new"), 1, 2)
    assert sorted(os.listdir(tmp_path / "new")) == [".versions.json", "1", "2"]
    assert check(fa.Channel(tmp_path / "old").get()) == 0


def test_pruning_reads_the_pins_of_a_run_that_was_started_again(tmp_path):
    publish(first := fa.Channel(run := tmp_path / "run"), 0, 1)
    shutil.rmtree(run)
    publish(fa.Channel(run), 0, pin="best")
    publish(first, 1, 2, 3)
    assert first.versions() == [0, 2, 3]


@pytest.mark.parametrize("call", ["rename", "unlink"])
def test_one_version_that_cannot_be_removed_does_not_stop_pruning(tmp_path, monkeypatch, call):
    def guarded(real, path, *more, **options):
        if "0" in Path(path).parts[: None if call == "rename" else -1]:
            raise PermissionError(13, "Permission denied", path)
        return real(path, *more, **options)

    monkeypatch.setattr(os, "unlink", partial(guarded, os.unlink))
    monkeypatch.setattr(os, "rename", partial(guarded, os.rename))
    monkeypatch.setattr("float_array.storage.local_commit.rename", os.rename)
    publish(fa.Channel(tmp_path, keep=1), *range(5))
    assert sorted(path.parent.name for path in tmp_path.rglob("model.safetensors")) == ["0", "4"]


def test_a_damaged_manifest_keeps_its_base_and_hides_no_newer_pin(tmp_path):
    channel = fa.Channel(tmp_path, deltas=True)
    publish(channel, 0, 1, pin="best")
    (tmp_path / "1/.channel.json").write_bytes(b"")
    with pytest.raises(fa.FormatError, match="manifest"):  # and not version 0, which had that pin
        channel.get("best")
    publish(channel := fa.Channel(tmp_path, keep=1), 2, pin="best")
    publish(channel, 3, 4)
    assert channel.versions() == [0, 1, 2, 4] and channel.get("best").number == 2
    publish(channel := fa.Channel(tmp_path, keep=2), 5)
    (tmp_path / "4/.channel.json").write_bytes(b"")
    assert channel.get("best").number == 2


@posix_only("symlinks")
def test_a_version_behind_a_link_is_verified_and_a_broken_link_is_not_absent(tmp_path):
    publish(fa.Channel(run := tmp_path / "run"), 0, 1)
    (run / "1").rename(tmp_path / "archive")
    (run / "1").symlink_to(tmp_path / "archive")
    (tmp_path / "best.safetensors").symlink_to(run / "0/model.safetensors")
    for path in (run / "0/model.safetensors", run / "1/model.safetensors"):
        flip(path, -1)
    for path in (run, f"{run}//0//", tmp_path / "best.safetensors"):
        with pytest.raises(fa.FormatError, match="checksum"):
            fa.load(path).data()
    shutil.rmtree(tmp_path / "archive")
    with pytest.raises(fa.FormatError, match="link"):
        fa.load(run)
    assert publish(fa.Channel(run), 2) == [2]


def test_a_delta_has_the_configs_of_its_side_files(tmp_path):
    fa.save(weights_of(0), tmp_path / "model/adapter_model.safetensors")
    for name in ("config.json", "adapter_config.json"):
        (tmp_path / "model" / name).write_text('{"r": 1}')
    follower = (channel := fa.Channel(tmp_path / "run", deltas=True)).follow()
    for number in (0, 1):
        publish(channel, number, side_files_from=tmp_path / "model")
        for weights in (next(follower).weights, fa.load(tmp_path / "run")):
            assert weights.description.config == weights.description.adapter_config == {"r": 1}
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_a_bucket_keeps_a_users_weights_and_takes_few_requests_however_long_the_run(server, bucket):
    channel = fa.Channel(bucket, keep=20)
    publish(channel, *range(21))
    server.set()
    publish(channel, 21)
    assert len(server.requests()) < 50
    channel.rollback(10)
    fa.save(weights_of(7), f"{bucket}/15", max_shard_size=100)
    with pytest.raises(FileExistsError):
        publish(channel, 15, version=15)
    same_weights(fa.load(f"{bucket}/15"), weights_of(7))


def test_a_version_without_permission_is_not_taken_as_absent(tmp_path, monkeypatch):
    publish(channel := fa.Channel(tmp_path, keep=None), 0, 1)

    def guarded(real, path, *more, **options):
        if os.path.join(tmp_path, "1", "") in str(path):
            raise PermissionError(13, "Permission denied", path)
        return real(path, *more, **options)

    for owner, name in (os, "stat"), (local_file, "open_file"):
        monkeypatch.setattr(owner, name, partial(guarded, getattr(owner, name)))
    for read in (channel.get, lambda: fa.load(tmp_path), lambda: next(channel.follow())):
        with pytest.raises(PermissionError):
            read()
    assert publish(channel, 2) == [2]


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 100}, {"deltas": True}], ids=str)
def test_no_flipped_bit_of_any_file_is_returned(tmp_path, options, capsys):
    publish(fa.Channel(tmp_path, **options), 0, 1)
    rng = np.random.default_rng(0)
    readers = [
        lambda n: fa.Channel(tmp_path).get(n),
        lambda n: fa.load(tmp_path / str(n)).data(),
        lambda n: fa.digest(fa.load(f"{tmp_path}@{n}", mmap=False)),
    ]
    for path in tmp_path.glob("*/*"):
        for offset in [-1, *rng.integers(path.stat().st_size, size=4)]:
            flip(path, offset)
            for read in readers:
                with pytest.raises(fa.FormatError):
                    read(int(path.parent.name))
            assert main(["verify", str(tmp_path)]) == 1 and path.name in capsys.readouterr().out
            flip(path, offset)
    assert main(["verify", str(tmp_path)]) == 0


def test_damage_is_named_and_affects_only_its_own_tensor(tmp_path, capsys):
    weights = {name: np.full(1 << 19, i, np.float32) for i, name in enumerate("abc")}
    fa.Channel(tmp_path / "run").publish(weights).result()
    flip(tmp_path / "run/0/model.safetensors", -(3 << 20))
    shutil.copytree(tmp_path / "run/0", tmp_path / "copy")
    loaded = fa.load(tmp_path / "run")
    assert loaded["a"][5].item() == 0 and loaded["c"].data().all()
    with pytest.raises(fa.FormatError, match='"b" fails its checksum'):
        loaded["b"].data()
    for path in ("run", "run@0", "run/0", "copy"):
        assert main(["verify", str(tmp_path / path)]) == 1
        assert re.findall(r'"(\w)"', capsys.readouterr().out) == ["b"]
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "out")]) == 2
    assert main(["verify", str(tmp_path / "absent")]) == 2


@pytest.mark.slow
def test_a_flipped_bit_in_a_bucket_is_not_returned(server, bucket):
    fa.Channel(bucket).publish({"w": np.ones(3 << 20, np.float32)}).result()
    content = bytearray(server.ask("GET", key := f"/{bucket[5:]}/0/model.safetensors"))
    content[-9] ^= 1
    server.ask("PUT", key, content)
    assert fa.load(bucket)["w"][:9].data().all() and main(["verify", bucket]) == 1
    for read in (fa.Channel(bucket).get, fa.load(bucket).data, fa.load(bucket)["w"][-2].item):
        with pytest.raises(fa.FormatError, match='"w" fails its checksum'):
            read()


def test_a_published_version_is_not_saved_over_but_a_copy_of_it_may_be(tmp_path):
    publish(fa.Channel(tmp_path / "run"), 0)
    with pytest.raises(fa.FormatError, match="published version"):
        fa.save(weights_of(1), tmp_path / "run/0")
    fa.save(weights_of(1), tmp_path / "run/0/more.safetensors")
    shutil.copytree(tmp_path / "run/0", tmp_path / "copy")
    fa.save(weights_of(1), tmp_path / "copy")
    same_weights(fa.load(tmp_path / "copy"), weights_of(1))


def test_a_run_and_its_pins_are_sources_everywhere(location, tmp_path, capsys):
    with fa.Channel(location, deltas=True) as channel:
        publish(channel, 0), publish(channel, 1, pin="best"), publish(channel, 2)
        newest = fa.load(location)
        for path, number in {"": 2, "@best": 1, "@0": 0, "/1": 1}.items():
            same_weights(fa.load(location + path), weights_of(number))
        assert not newest.is_stale() and publish(channel, 3) and newest.is_stale()
    out = str(tmp_path / "out")
    assert main(["convert", f"{location}@best", out]) == main(["diff", out, f"{location}@1"]) == 0
    assert main(["merge", location, f"{location}@best", "-o", f"{out}2"]) == 0
    assert main(["digest", location]) == main(["inspect", location, "--stats"]) == 0
    assert fa.digest(weights_of(3)) in capsys.readouterr().out
    for wanted, cause in {"worst": '"best"', "9": "no version 9"}.items():
        with pytest.raises(FileNotFoundError, match=cause):
            fa.load(f"{location}@{wanted}")
    fa.save(weights_of(7), f"{location}@best")  # a path that exists wins
    same_weights(fa.load(f"{location}@best"), weights_of(7))


def test_side_files_are_part_of_a_version(location, tmp_path):
    fa.save(weights_of(0), model := tmp_path / "model")
    (model / "templates").mkdir()
    for name in ("config.json", "templates/chat.jinja"):
        (model / name).write_text('{"a": 1}')
    channel = fa.Channel(location, keep=1)
    publish(channel, 0, 1, side_files_from=model)
    assert main(["convert", location, str(tmp_path / "out")]) == main(["verify", location]) == 0
    assert (tmp_path / "out/templates/chat.jinja").read_text() == '{"a": 1}'
    with pytest.raises(FileNotFoundError):
        fa.load(f"{location}/0")
    assert channel._backend.numbered() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("deltas", [False, True, pytest.param(None, marks=in_memory)])
def test_after_a_rollback_steps_are_repeated_and_followers_go_back(location, deltas):
    with (
        fa.Channel(keep=9)
        if deltas is None
        else fa.Channel(location, keep=9, deltas=deltas) as channel
    ):
        publish(channel, 0, 1, pin="best"), publish(channel, 2, 3, pin="best")
        follower, same, waiting = (channel.follow(after=n, timeout=PATIENCE) for n in (0, 0, 3))
        assert next(follower).number == next(same).number == 3
        with pytest.raises(KeyError, match="no version 7"):
            channel.rollback(7)
        channel.rollback(1)
        assert channel.versions() == [0, 1] and check(channel.get("best")) == 1
        assert check(next(follower)) == check(next(waiting)) == 1
        assert publish(channel, 20, 30) == [2, 3]
        same_weights(next(same).weights, weights_of(30))  # its number, but another version
        if deltas is not None:
            same_weights(fa.load(f"{location}/2"), weights_of(20))


def test_a_rollback_keeps_the_runs_keep_and_a_users_files(tmp_path):
    publish(fa.Channel(tmp_path, keep=2), 0, 1)
    publish(fa.Channel(tmp_path, keep=None), 2)
    (tmp_path / "2/notes.txt").write_text("mine")
    (channel := fa.Channel(tmp_path)).rollback(1)
    assert publish(channel, 2, 3) == [2, 3] and channel.versions() == [0, 1, 2, 3]
    assert [path.read_text() for path in tmp_path.glob("2.rolled-back-*/*")] == ["mine"]


def test_a_follower_continues_with_a_run_that_was_started_again(tmp_path):
    publish(fa.Channel(run := tmp_path / "run"), 0, 1)
    follower = fa.Channel(run).follow(timeout=PATIENCE)
    assert next(follower).number == 1
    shutil.rmtree(run)
    publish(fa.Channel(run), 0)
    assert check(next(follower)) == 0


@pytest.mark.parametrize("kind", marked(["folder", "memory"]))
def test_close_raises_the_first_unread_failure_and_ends_followers(tmp_path, kind):
    def failing(error):
        array, writer = fa.promise(fa.Spec(2))
        writer.fail(error)
        return {"w": array}

    channel = fa.Channel(None if kind == "memory" else tmp_path)
    thread = threading.Thread(target=list, args=[channel.follow()], daemon=True)
    thread.start()
    with pytest.raises(ZeroDivisionError), channel:
        assert channel.publish(failing(KeyError())).exception(PATIENCE)
        channel.publish(failing(ZeroDivisionError()))
        channel.publish(weights_of(0))
    thread.join(PATIENCE)
    assert not thread.is_alive() and channel.close() is None


def test_a_poll_takes_no_stat_of_each_version(tmp_path, monkeypatch):
    publish(channel := fa.Channel(tmp_path, keep=None), 0)
    for number in range(1, 300):
        shutil.copytree(tmp_path / "0", tmp_path / str(number), copy_function=os.link)
    calls, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *a, **k: calls.append(a) or stat(*a, **k))
    assert channel.get().number == 299 and len(calls) < 30
