import errno
import json
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import float_array as fa
from float_array.cli.main import main
from float_array.storage.local_commit import RenameCommitter
from float_array.system import list_folder
from tests.channel.samples import check, check_newest, publish, weights_of
from tests.platforms import WINDOWS, optional, posix_only, windows_only
from tests.storage.toys import Bucket, register
from tests.support import PATIENCE, same_weights


def test_a_version_is_a_model_folder_and_a_new_publisher_continues_from_the_newest(tmp_path):
    publish(fa.Channel(tmp_path), 0, 1, pin="best")
    assert publish(fa.Channel(tmp_path), 2, 3, 4) == [2, 3, 4]
    assert sorted(os.listdir(tmp_path)) == [".versions.json", "1", "3", "4"]
    same_weights(fa.load(tmp_path / "4"), weights_of(4))
    assert check(fa.Channel(tmp_path).get("best")) == 1


@pytest.mark.slow
def test_transformers_opens_a_full_version_and_fails_on_a_delta(tmp_path):
    from safetensors import SafetensorError, safe_open

    GPT2Config = optional("transformers").GPT2Config
    GPT2LMHeadModel = optional("transformers").GPT2LMHeadModel

    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=1000)
    model, channel = GPT2LMHeadModel(config), fa.Channel(tmp_path, deltas=True)
    for number in "01":
        channel.publish(model.state_dict()).result()
        config.save_pretrained(tmp_path / number)
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "0")
    assert fa.digest(loaded.state_dict()) == fa.digest(model.state_dict())
    with pytest.raises(OSError, match="no file named"):
        GPT2LMHeadModel.from_pretrained(tmp_path / "1")
    with pytest.raises(SafetensorError):
        safe_open(tmp_path / "1/model.delta", "np")


def test_a_follower_makes_no_folder_and_may_come_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follower = fa.Channel("run")
    assert follower.versions() == [] and not os.listdir()
    monkeypatch.chdir("/")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn" if WINDOWS else "fork")
    ) as pool:
        newest = pool.submit(check_newest, follower)
        publish(fa.Channel(tmp_path / "run"), 0)
        assert newest.result() == 0


def test_pruning_removes_only_what_a_channel_wrote(tmp_path):
    fa.save(weights_of(1), tmp_path / "1")
    fa.save(weights_of(7), tmp_path / "007")
    channel = fa.Channel(tmp_path, keep=1)
    publish(channel, 0)
    (tmp_path / "0/eval.json").write_text("{}")
    with pytest.raises(FileExistsError, match="Version 1 cannot be published"):
        channel.publish(weights_of(1), version=1).result()
    assert publish(channel, 2, 3) == [2, 3] and channel.versions() == [3]
    assert sorted(os.listdir(tmp_path)) == [".versions.json", "0", "007", "1", "3"]
    assert os.listdir(tmp_path / "0") == ["eval.json"]
    same_weights(fa.load(tmp_path / "1"), weights_of(1))


def test_a_manifest_cannot_make_pruning_reach_outside_its_folder(tmp_path):
    channel = fa.Channel(tmp_path / "run", keep=1)
    publish(channel, 0)
    (tmp_path / "mine").touch()
    path = tmp_path / "run/0/.channel.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": {"../../mine": 0}}))
    with pytest.raises(fa.FormatError, match=r"0.\.channel\.json is damaged"):
        channel.get()
    assert publish(fa.Channel(tmp_path / "run", keep=1), 1) == [1]
    assert (tmp_path / "mine").exists() and check(channel.get()) == 1


def test_of_publishers_of_one_number_just_one_succeeds(tmp_path):
    def attempt(who, number):
        barrier.wait()
        try:
            return channels[who].publish(weights_of(who), version=number).result() == number
        except ValueError as error:
            assert "must be greater than the latest" in str(error)
            return False

    barrier, channels = threading.Barrier(3), [fa.Channel(tmp_path) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        for number in range(10):
            won = list(threads.map(attempt, range(3), [number] * 3))
            assert sum(won) == 1
            same_weights(fa.load(tmp_path / str(number)), weights_of(won.index(True)))
    # A loser may interrupt the winner's pruning, which the next publish then completes.
    assert publish(channels[0], 10) == [10]
    assert sorted(os.listdir(tmp_path)) == [".versions.json", "10", "9"]


@pytest.mark.parametrize("deltas", [False, True])
def test_a_full_disk_leaves_the_last_version_and_no_leftovers(tmp_path, monkeypatch, deltas):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    channel = fa.Channel(tmp_path, deltas=deltas)
    publish(channel, 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            publish(channel, 5)
    assert sorted(os.listdir(tmp_path)) == [".versions.json", "0"]
    assert publish(channel, 1, 2) == [1, 2] and check(channel.get()) == 2


def test_a_channel_needs_no_locks_and_reads_eagerly_on_a_network_disk(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("float_array.storage.local_locks.try_lock", refuse)
    monkeypatch.setattr(RenameCommitter, "loses_open_files", lambda _: True)
    channel = fa.Channel(tmp_path)
    publish(channel, 0, 1, 2)
    version = channel.get()
    os.truncate(tmp_path / "2/model.safetensors", 0)
    assert check(version) == 2


def test_a_version_that_is_pruned_while_it_is_opened_is_skipped(tmp_path, monkeypatch):
    channel, ask = fa.Channel(tmp_path, keep=1), RenameCommitter.loses_open_files
    publish(channel, 0)
    later = [1]
    monkeypatch.setattr(
        RenameCommitter,
        "loses_open_files",
        lambda committer: (later and publish(channel, later.pop()), ask(committer))[1],
    )
    assert check(channel.get(timeout=PATIENCE)) == 1


def test_a_location_that_cannot_hold_a_channel_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        fa.Channel(tmp_path / "file")
    with pytest.raises(fa.FormatError, match="cannot hold a channel"):
        fa.Channel("hf://owner/name")
    with pytest.raises(fa.FormatError, match="cannot hold a channel"):
        fa.Channel(register(Bucket(), monkeypatch))  # it can be saved to, but has no lock


@pytest.mark.parametrize(
    "address", [":SECRET@host:7000", ":SECRET@host", "me:SECRET@[::1]:80/run", "127.0.0.1:7000"]
)
def test_the_address_of_a_server_is_not_taken_for_a_folder(address):
    with pytest.raises(ValueError, match="Put http://") as caught:
        fa.Channel(address)
    assert "SECRET" not in str(caught.value)
    for folder in ("run:2", "C:7000", r"C:\me@work\run", "a@b", f"./{address}"):
        assert "Channel in" in repr(fa.Channel(folder))


def test_a_channel_works_at_a_long_path_with_nested_side_files_and_pins_in_two_cases(tmp_path):
    fa.save(weights_of(0), model := tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/a.jinja").write_text("a")
    channel = fa.Channel(run := tmp_path.joinpath(*["long" * 20] * 4), keep=1)
    for number, pin in enumerate(["best", "BEST", None, None]):
        publish(channel, number, pin=pin, side_files_from=model)
    assert channel.versions() == [0, 1, 3] and check(channel.get("BEST")) == 1
    assert "additional_chat_templates/a.jinja" in channel._backend.read([3])[3].files
    same_weights(fa.load(f"{run}@best"), weights_of(0))
    channel.rollback(0)
    assert sorted(list_folder(str(run))) == [".versions.json", "0/"]
    assert main(["verify", str(run)]) == 0


@pytest.mark.parametrize("name", [r"..\mine", "C:mine", "a:stream", "NUL", "a/con.txt", "a."])
@windows_only("other systems allow these names")
def test_a_manifest_with_a_name_that_is_special_on_windows_is_refused(tmp_path, name):
    publish(channel := fa.Channel(tmp_path), 0)
    manifest = channel._backend.read([0])[0]
    changed = manifest._replace(files=manifest.files | {name: 0}, checksums={})
    (tmp_path / "0/.channel.json").write_bytes(changed.encoded())
    with pytest.raises(fa.FormatError, match="not the manifest"):
        channel.get()


def test_inspect_lists_the_versions_with_their_sizes_and_pins(tmp_path, capsys):
    channel = fa.Channel(tmp_path / "run", deltas=True)
    publish(channel, 0, 1, pin="best\x1b")
    publish(channel, 2)
    assert main(["inspect", str(tmp_path / "run")]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["0", "full", "78.3", "KiB", "78.1", "KiB"]
    assert lines[2][:4] == ["1", "delta", "of", "0"] and lines[2][-1] == r"best\x1b"
    main(["inspect", "--json", str(tmp_path / "run")])
    last = json.loads(capsys.readouterr().out)["versions"][-1]
    size = (tmp_path / "run/2/model.delta").stat().st_size
    assert (last["number"], last["base"], last["stored_bytes"], last["pin"]) == (2, 1, size, None)


@posix_only("symlinks")
def test_a_delta_version_converts_to_an_ordinary_model_folder(tmp_path):
    publish(fa.Channel(tmp_path / "run", deltas=True), 0, 1)
    (tmp_path / "run/1/config.json").write_text("{}")
    (tmp_path / "latest").symlink_to("run/1")
    assert main(["convert", str(tmp_path / "latest"), str(tmp_path / "out")]) == 0
    shutil.rmtree(tmp_path / "run")
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert np.array_equal(fa.load(tmp_path / "out")["w"], weights_of(1)["w"])
