"""`float-array mirror` between folders and buckets. tests/cli/test_network.py uses servers."""

import os
import random
import shutil
import threading
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import float_array as fa
from float_array.channel import mirror as mirror_module
from float_array.channel.mirror import Mirror
from float_array.checkpoints.distributed.rank_state import RANKS_KEY
from float_array.checkpoints.runs import Run
from float_array.checkpoints.save_plan import SavePlan
from float_array.cli.main import main
from float_array.storage.file import MemoryFile
from float_array.storage.local_commit import latest_target
from float_array.storage.local_store import LOCAL
from float_array.storage.writable import CopyWriter
from tests.channel.samples import check, publish, weights_of
from tests.channel.test_runs import as_legacy_format, flip
from tests.platforms import WINDOWS, posix_only
from tests.storage.toys import LockingBucket, register
from tests.support import PATIENCE, eventually, same_weights

needs_links = posix_only("there, `latest` is a symlink")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mirror_module, "_ROLLBACK_WAIT_SECONDS", 0)


def once(*options, source="run", dest="copy"):
    return main(["mirror", source, dest, "--once", *options])


def value_in(path):
    weights = fa.load(path)
    same_weights(weights, weights_of(value := int(weights["number"].item())))
    return value


def values(path="copy"):
    return {number: value_in(f"{path}/{number}") for number in fa.Channel(path).versions()}


def latest():
    return latest_target(LOCAL, "copy")


def files_in(path):
    return {x: x.read_bytes() for x in Path(path).rglob("*") if x.is_file()}


def restart(*numbers, **options):
    shutil.rmtree("run")
    publish(fa.Channel("run", **options), *numbers)


@contextmanager
def following(**options):
    """Run a mirror from "run" to "copy" on a thread, which catches up before it ends."""
    source, stop = fa.Channel("run")._backend, threading.Event()
    source.has_ended = stop.is_set
    mirror = Mirror(source, fa.Channel("copy")._backend, **options)
    job = fa.submit(mirror.follow, source)
    try:
        yield source
    finally:
        stop.set()
        job.result(PATIENCE)


@pytest.mark.parametrize(
    "route", ["folder folder", "folder toy", "toy folder", "folder bucket", "bucket folder"]
)
def test_a_whole_run_is_copied_in_full_with_its_pins_and_side_files(route, request, monkeypatch):
    places = {"toy": register(LockingBucket(), monkeypatch)}
    if "bucket" in route:
        places["bucket"] = request.getfixturevalue("bucket")
    source, dest = map(places.get, route.split(), ["run", "copy"])
    Path("model/templates").mkdir(parents=True)
    for name in ("config.json", "templates/chat.jinja"):
        Path("model", name).write_text('{"a": 1}')
    channel = fa.Channel(source, deltas=True, max_shard_size=1000)
    for number in range(4):
        notes = {"pin": "best" if number < 2 else None, "metadata": {"step": str(number)}}
        publish(channel, number, side_files_from="model", **notes)
    assert once(source=source, dest=dest) == 0
    assert values(dest) == {1: 1, 2: 2, 3: 3} and check(fa.Channel(dest).get("best")) == 1
    assert all(x.entry and not x.delta for _, x in fa.Channel(dest)._backend.manifests())
    assert fa.load(dest).metadata["step"] == "3" and main(["verify", dest]) == 0
    assert main(["convert", dest, "out"]) == 0 and Path("out/templates/chat.jinja").exists()
    assert once("--keep", "all", source=source, dest=dest) == 0
    assert values(dest) == {n: n for n in range(4)}


def test_a_copy_has_the_weights_name_and_the_rank_state_of_its_source():
    fa.save(weights_of(0), "model/adapter_model.safetensors")
    Path("model/adapter_config.json").write_text('{"r": 1}')
    publish(fa.Channel("run", deltas=True), 0, 1, side_files_from="model")
    assert once() == 0 and all(Path(f"copy/{n}/adapter_model.safetensors").exists() for n in "01")

    backend, name = fa.Channel("ranks")._backend, "model.ranks-0123abcd"
    backend.side_files = lambda *_: ({name: b"state"}, "model.safetensors")
    backend.stage(fa.WeightMap(weights_of(0), {RANKS_KEY: name}), None)(None, None)
    assert once(source="ranks", dest="ranks-copy") == 0
    assert fa.load("ranks-copy")._provenance.rank_state == name
    assert Path("ranks-copy/0", name).read_bytes() == b"state"


def test_side_files_from_a_model_are_corrected_for_the_weights(capsys):
    fa.Channel("run").publish({"w": np.ones(4, np.float16)}).result()
    assert once("--side-files-from", "model") == 2 and "model folder" in capsys.readouterr().err
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "gpt2", "dtype": "float32"}')
    assert once("--side-files-from", "model") == 0
    assert fa.load("copy/latest").config["dtype"] == "float16"


def test_a_run_of_an_old_release_is_copied_and_gains_checksums():
    publish(channel := fa.Channel("run", deltas=True), 0, pin="best")
    publish(channel, 1, 2)
    as_legacy_format(Path("run"))
    assert once() == once() == 0 and values() == {0: 0, 1: 1, 2: 2}
    assert value_in("copy@best") == 0 and next(fa.Channel("copy")._backend.manifests())[1].checksums


def test_a_delta_is_applied_to_the_last_copy_and_a_damaged_copy_is_avoided():
    publish(channel := fa.Channel("run", deltas=True), 0, 1)
    assert once() == 0
    publish(channel, 2, 3, 4)
    flip(Path("run/0/model.safetensors"), -1)
    assert once("--keep", "1") == 0 and values() == {4: 4}
    flip(Path("run/0/model.safetensors"), -1)
    flip(Path("copy/4/model.safetensors"), -1)
    publish(channel, 5)
    assert once("--keep", "1") == 0 and values() == {5: 5}


def test_a_damaged_version_is_skipped_and_the_others_are_copied(capsys):
    publish(fa.Channel("run", keep=None), 0, 1, 2)
    flip(Path("run/2/model.safetensors"), -1)
    Path("run/0/.channel.json").write_text("")
    assert once() == 2 and "were not copied: 0, 2" in capsys.readouterr().err.replace('"', "")
    assert values() == {1: 1} and value_in("copy/latest") == 1


def test_a_version_in_a_format_that_no_channel_writes_is_not_parsed(capsys):
    backend = fa.Channel("run")._backend
    fa.save(weights_of(0), "weights.pt")
    content = CopyWriter(MemoryFile(Path("weights.pt").read_bytes()))
    with patch.object(SavePlan, "contents", lambda *_: ("model.pt", {"model.pt": content})):
        backend.stage(fa.WeightMap(weights_of(0)), None)(None, None)
    assert value_in("run") == 0
    assert once() == 2 and "only safetensors" in capsys.readouterr().err


def test_without_keep_a_mirror_prunes_nothing_that_either_run_would_keep():
    publish(channel := fa.Channel("run", keep=2), 0, 1)
    assert once() == once("--keep", "all") == 0
    publish(channel, 2, 3)
    assert once() == 0 and [*values()] == [0, 1, 2, 3]
    assert once("--keep", "1") == 0 and [*values()] == [3]


@pytest.mark.parametrize("kind", ["run", "mirror", "model", "latest", "older backup"])
def test_a_destination_that_holds_something_else_is_refused_and_unchanged(kind, capsys):
    publish(fa.Channel("run"), 0)
    if kind == "run":
        publish(fa.Channel("copy"), 5, 6)
    elif kind == "mirror":
        publish(fa.Channel("other"), 5, 6)
        once(source="other")
    elif kind == "older backup":
        shutil.copytree("run", "other")
        publish(fa.Channel("other"), 1)
        once(source="other")
    elif kind == "model":
        fa.save(weights_of(5), "copy")
    else:
        Path("copy").mkdir()
        Path("copy/latest").write_text("global_step5")
    before = files_in("copy")
    assert once("--keep", "1") == 2 and "Nothing was deleted" in capsys.readouterr().err
    assert files_in("copy") == before


def test_a_source_that_has_moved_is_recognized_and_an_empty_one_changes_nothing(capsys):
    publish(fa.Channel("run"), 0, 1)
    assert once() == 0
    os.rename("run", "moved")
    assert once() == 2 and "no version to mirror" in capsys.readouterr().err
    publish(fa.Channel("moved"), 2)
    assert once(source="moved") == 0 and values() == {1: 1, 2: 2}


def test_a_restarted_source_does_not_destroy_its_backup(monkeypatch, capsys):
    bucket = register(LockingBucket(), monkeypatch)
    publish(fa.Channel("run"), 0, 1)
    assert once() == once(dest=bucket) == 0
    restart(10)
    assert once() == 0 and values() == {0: 10} and value_in("copy/latest") == 10
    assert sorted(map(value_in, Path("copy").glob("*.replaced-*"))) == [0, 1]
    assert once(dest=bucket) == 2 and "started again" in capsys.readouterr().err
    assert values(bucket) == {0: 0, 1: 1}
    assert once("--keep", "2", dest=bucket) == 0 and values(bucket) == {0: 10}


def test_a_source_that_is_being_deleted_is_not_taken_for_a_rollback(monkeypatch):
    publish(fa.Channel("run"), 0, 1)
    assert once() == 0
    shutil.rmtree("run/1")
    monkeypatch.setattr("time.sleep", lambda _: shutil.rmtree("run", ignore_errors=True))
    assert once() == 2 and values() == {0: 0, 1: 1}


def test_a_running_mirror_follows_publishes_outages_rollbacks_and_restarts(caplog):
    def shows(value):
        eventually(lambda: latest() and value_in("copy/latest") == value)

    def unreachable(*_):
        del source.newest
        raise ConnectionError("The source is away.")

    channel = fa.Channel("run", deltas=True)
    with following() as source:
        publish(channel, 0, pin="best"), shows(0)
        mapped = fa.load("copy/latest").data()
        source.newest = unreachable
        publish(channel, 1, 2), shows(2)
        eventually(lambda: "keeps trying" in caplog.text)
        channel.rollback(1), shows(1)
        os.rename("run", "old")
        publish(fa.Channel("run"), 20), shows(20)
    assert values() == {0: 20} and [*map(value_in, Path("copy").glob("*.replaced-*"))] == [0]
    same_weights(mapped, weights_of(0))


def test_a_mirror_that_is_slower_than_pruning_still_gets_the_newest_version(monkeypatch):
    def overtaken(self, *arguments, write=Mirror._write):
        publish(channel, channel.versions()[-1] + 1)
        assert channel.versions()[-1] < 20
        write(self, *arguments)

    publish(channel := fa.Channel("run", keep=2), 0, 1)
    monkeypatch.setattr(Mirror, "_write", overtaken)
    assert once() == 0 and value_in("copy/latest") > 1


@needs_links
def test_a_mirror_that_cannot_switch_latest_fails_and_the_next_one_switches_it(capsys):
    publish(fa.Channel("run", keep=1), 0)
    with patch.object(os, "symlink", side_effect=PermissionError(1, "No symlinks here")):
        assert once() == 2 and "No symlinks" in capsys.readouterr().err
    assert once() == 0 and value_in("copy/latest") == 0


def test_two_mirrors_may_write_to_one_folder():
    channel = fa.Channel("run", deltas=True)
    with following(), following():
        for number in range(10):
            publish(channel, number)
            eventually(lambda n=number: fa.Channel("copy")._backend.linked() == n)
    assert values()[9] == value_in("copy/latest") == 9


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("change", ["publish", "rollback", "restart"])
def test_latest_is_complete_wherever_a_mirror_is_killed_and_the_next_one_cleans_up(change):
    def call(real, *arguments, **options):
        if next(calls) >= limit:  # no later call has an effect, as after a kill
            raise Killed
        return real(*arguments, **options)

    publish(channel := fa.Channel("run", keep=3), 0, 1)
    assert once("--keep", "1", dest="before") == 0
    {"publish": lambda: publish(channel, 2), "rollback": lambda: channel.rollback(0)}.get(
        change, lambda: restart(10, 11)
    )()
    newest, value = max(values("run").items())
    for limit in count():
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree("before", "copy", symlinks=True)
        calls, status = count(), None
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for name in ("rename", "replace", "mkdir", "unlink", "rmdir", "symlink", "link"):
                patch.setattr(os, name, partial(call, getattr(os, name)))
            status = once("--keep", "1")
        assert value_in("copy/latest") in (1, value), limit
        assert once("--keep", "1") == 0 and value_in("copy/latest") == value
        assert {*os.listdir("copy")} == {
            ".versions.json",
            str(newest),
            ".latest" if WINDOWS else "latest",
        }, limit
        if status == 0:
            break
    assert limit > 10


def test_later_publishes_and_rollbacks_keep_latest_on_a_complete_folder(capsys):
    publish(fa.Channel("run"), 0)
    assert once() == 0
    loaded, channel = fa.load("copy/latest"), fa.Channel("copy", keep=3)
    publish(channel, 1, 2, 3)
    assert latest() == "3" and loaded.is_stale()
    channel.rollback(2)
    assert latest() == "2"
    publish(fa.Channel("copy", keep=1, deltas=True), 3, 4)
    assert value_in("copy/latest") == 3 and value_in("copy") == 4
    for command in ("verify", "inspect", "digest"):
        assert main([command, "copy"]) == main([command, "copy/latest"]) == 0
    shutil.rmtree("copy/3")
    assert main(["verify", "copy"]) == 1 and '"latest" points to' in capsys.readouterr().out


@needs_links
def test_a_link_that_the_user_made_is_not_moved_and_its_version_is_not_pruned():
    publish(channel := fa.Channel("run", keep=1), 0)
    os.symlink("0", "run/latest")
    publish(channel, 1, 2)
    assert channel.versions() == [0, 2] and value_in("run/latest") == 0


@needs_links
@pytest.mark.parametrize("path", ["copy/latest", "copy/latest/model.safetensors"])
def test_load_is_not_confused_by_a_switch_of_latest(path, monkeypatch):
    def switch(folder, read=fa.checkpoints.runs.read_manifest):
        manifest = read(folder)
        os.symlink(str(1 - int(os.readlink("copy/latest"))), "copy/next")
        os.rename("copy/next", "copy/latest")
        return manifest

    publish(fa.Channel("run"), 0, 1)
    assert once() == 0
    monkeypatch.setattr("float_array.checkpoints.runs.read_manifest", switch)
    assert value_in(path) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_the_copy_has_the_newest_and_pinned_versions_of_the_source(seed):
    rng, numbers = random.Random(seed), count()
    publish(channel := fa.Channel("run", keep=3, deltas=seed > 0), next(numbers))
    for _ in range(40):
        action = rng.choice(["publish"] * 4 + ["rollback", "restart"] + ["mirror"] * 2)
        if action == "rollback":
            channel.rollback(rng.choice(channel.versions()))
        elif action == "mirror":
            assert once("--keep", "2") == 0
            source, copy = values("run"), values()
            assert [*copy.items()][-1] == [*source.items()][-1]
            assert all(copy[n] == source[n] for n in {*[*source][-2:], *copy} & source.keys())
            for pin, number in channel._backend.pins().items():
                assert value_in(f"copy@{pin}") == source[number]
            assert Run.linked(fa.Channel("copy")._backend) == max(source)
        else:
            shutil.rmtree("run") if action == "restart" else None
            publish(channel, next(numbers), pin=rng.choice([None, None, "a", "b"]))
