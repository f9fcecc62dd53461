import gzip
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import float_array as fa
from float_array.storage.local_file import LocalFile
from float_array.system import remove_file
from tests.checkpoints.samples import version
from tests.platforms import linux_only, posix_only
from tests.support import PATIENCE, eventually, run_python, same_weights
from tests.workers.probes import open_files

INDEX = "model.safetensors.index.json"


def sharded(folder, weight_map=None):
    """Write two shards as another library would. Both have "a", with different values."""
    safetensors.numpy.save_file({"a": np.ones(2)}, folder / "one")
    safetensors.numpy.save_file(
        {"a": np.zeros(2), "b": np.ones(3), "c": np.ones(1)}, folder / "two"
    )
    weight_map = {"a": "one", "b": "two"} if weight_map is None else weight_map
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return {"a": np.ones(2), "b": np.ones(3)}


def test_the_index_decides_which_shard_a_tensor_comes_from(tmp_path):
    expected = sharded(tmp_path)
    (tmp_path / "no suffix").write_bytes((tmp_path / INDEX).read_bytes())
    for name in ("", INDEX, "model.safetensors", "no suffix"):
        same_weights(fa.load(tmp_path / name), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_has_saved_loads(encoding, tmp_path):
    expected = sharded(tmp_path, {"a": "./one", "b": "two"})
    text = (tmp_path / INDEX).read_text()
    (tmp_path / INDEX).write_text(text, encoding, newline="\r\n")
    same_weights(fa.load(tmp_path), expected)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"a": "gone"}, 'the shard "gone", which is missing'),
        ({"a": "one/more"}, "which is missing"),
        ({"a": "x" * 5000}, "which is missing"),
        ({"b": "one"}, 'puts "b" in one, which lacks it'),
        ({"a": "../one"}, "outside its own folder"),
        ({"a": "sub/../../one"}, "outside its own folder"),
        ({"a": "/one"}, "outside its own folder"),
        ({"a": "."}, "not a regular file"),
        ({"a": INDEX}, "is not a safetensors, torch"),
        ({"a": "one\0"}, "not a file name"),
        ({"a": ["one"]}, "not a file name"),
        ([], 'no "weight_map"'),
    ],
)
def test_a_bad_index_is_refused_with_the_cause(weight_map, cause, tmp_path):
    sharded(tmp_path, weight_map)
    with pytest.raises(fa.FormatError, match=cause):
        fa.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "two"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (gzip.compress(b"weights"), "Unpack it first"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (pickle.dumps({"a": [1.5]}), "a plain pickle"),
        (pickle.dumps({"a": [1.5]}, 2), "a plain pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_checkpoint_is_identified(name, content, cause, tmp_path):
    sharded(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fa.FormatError, match=f"{name} is .*{cause}"):
        fa.load(tmp_path)


@pytest.mark.parametrize(("text", "cause"), [("", "it is empty"), ('{\n"a": 1,\n}', "line [23]")])
def test_an_index_that_is_not_json_says_where(text, cause, tmp_path):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(fa.FormatError, match=cause):
        fa.load(tmp_path)


@posix_only("creates a named pipe")
def test_a_named_pipe_is_refused_with_no_wait(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fa.FormatError, match="not a regular file"):
        fa.load(tmp_path / "pipe")


@posix_only("creates symlinks")
def test_a_folder_of_symlinks_to_blobs_is_ordinary_input(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    expected = sharded(blobs)
    for i, blob in enumerate(sorted(blobs.iterdir())):
        (snapshot / blob.name).symlink_to(f"../blobs/{i}")
        blob.rename(blobs / str(i))
    same_weights(fa.load(snapshot), expected)
    assert not fa.load(snapshot).is_stale()


def test_a_folder_gives_its_checkpoint_in_the_order_that_transformers_prefers(tmp_path):
    for name in ("training_args.bin", "optimizer.pt", "rng_state_0.pth", "._x.safetensors"):
        (tmp_path / name).write_bytes(b"not weights")
    with pytest.raises(FileNotFoundError, match=r"No model\.safetensors or other checkpoint"):
        fa.load(tmp_path)
    names = ["x.gguf", "x.safetensors", "pytorch_model.bin", "model.safetensors"]
    for number, name in enumerate(names):
        safetensors.numpy.save_file(version(number), tmp_path / name)
        same_weights(fa.load(tmp_path), version(number))


@pytest.mark.parametrize("name", ["model.safetensors", "other.safetensors"])
def test_a_single_file_is_preferred_to_the_shards_of_its_name(name, tmp_path):
    fa.save(version(1), tmp_path / name, max_shard_size=128)
    fa.save(version(2), tmp_path / name)
    assert len(os.listdir(tmp_path)) == 4
    same_weights(fa.load(tmp_path), version(2))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.safetensors", "b.safetensors"], "several checkpoints"),
        (["a.pt", "b.npz"], "several checkpoints"),
        (["model-00001-of-00002.safetensors"], "but no index"),
        (["pytorch_model-00001-of-00002.bin", "training_args.bin"], "but no index"),
    ],
)
def test_a_folder_with_no_clear_checkpoint_is_not_guessed_at(names, cause, tmp_path):
    for name in names:
        safetensors.numpy.save_file(version(0), tmp_path / name)
    with pytest.raises(fa.FormatError, match=cause):
        fa.load(tmp_path)


@posix_only("removes the working folder")
def test_paths_may_start_at_home_or_be_relative_and_outlive_the_working_folder(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    fa.save(version(1), "~/model")
    weights = fa.load("model")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert not weights.is_stale()
    same_weights(fa.load("~/model"), weights)


@pytest.mark.parametrize("before", [None, 128])
@pytest.mark.parametrize("after", [None, 128, 64])
@pytest.mark.parametrize("opens", [0, 1, 2])
def test_a_save_in_the_middle_of_a_load_gives_one_whole_version(
    before, after, opens, tmp_path, monkeypatch
):
    fa.save(version(1), tmp_path, max_shard_size=before)
    real, counts = LocalFile.open, iter(range(100))

    def open_late(*args):
        if next(counts) == opens:
            fa.save(version(2), tmp_path, max_shard_size=after)
        return real(*args)

    monkeypatch.setattr(LocalFile, "open", open_late)
    same_weights(fa.load(tmp_path), version(1 if opens and not before else 2))


@pytest.mark.slow
def test_an_unrelated_process_follows_what_another_publishes(tmp_path):
    code = """if True:
        import sys, float_array as fa
        weights = fa.load(sys.argv[1])
        for _ in sys.stdin:
            old, stale = weights["h.3.w"], weights.is_stale()
            weights = fa.load(sys.argv[1]) if stale else weights
            values = weights["h.3.w"].data()
            shared = sys.platform == "win32" or sys.argv[1] in open("/proc/self/maps").read()
            print(stale, int(old[0]), int(values[0]), shared, flush=True)
    """
    fa.save(version(0), tmp_path)
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def look():
            print(file=it.stdin, flush=True)
            return it.stdout.readline().strip()

        assert look() == "False 3 3 True"
        for number, limit in enumerate([None, 128, 128, 64, None], 1):
            fa.save(version(number), tmp_path, max_shard_size=limit)
            assert look() == f"True {100 * number - 97} {100 * number + 3} True"
            assert look().startswith("False")
        it.stdin.close()
        assert it.wait(PATIENCE) == 0


def test_a_map_is_stale_once_its_checkpoint_is_gone_and_so_are_its_selections(tmp_path):
    fa.save(version(0), tmp_path / "a.safetensors")
    part = fa.load(tmp_path / "a.safetensors").select("h.1.*")
    assert not part.is_stale()
    remove_file(tmp_path / "a.safetensors")
    assert part.is_stale()


@pytest.mark.slow
@linux_only("reads /proc")
def test_dropping_a_map_closes_its_files_at_once(tmp_path):
    fa.save(version(0), tmp_path / "shards", max_shard_size=64)
    np.savez_compressed(tmp_path / "a.npz", **version(0))
    code = """
        import gc, os
        gc.disable()
        before = os.listdir("/proc/self/fd")
        for path in sys.argv[1:]:
            fa.load(path).data()
        assert os.listdir("/proc/self/fd") == before
    """
    run_python(code, tmp_path / "shards", tmp_path / "a.npz")


def test_safetensors_needs_none_of_the_other_readers(tmp_path):
    code = """
        fa.save({"a": np.ones(2)}, sys.argv[1])
        fa.load(sys.argv[1]).data()
        assert not {"zipfile", "pickletools", "gguf", "ml_dtypes"} & set(sys.modules)
    """
    run_python(code, tmp_path)


@linux_only("reads /proc")
def test_a_materialized_map_holds_no_file_and_still_knows_when_it_is_stale(tmp_path):
    fa.save({"x": np.ones(3)}, tmp_path)
    weights = fa.load(tmp_path).materialize().wait()
    eventually(lambda: not any(str(tmp_path) in name for name, _ in open_files("self")))
    assert not weights.is_stale()
    fa.save({"x": np.zeros(3)}, tmp_path)
    assert weights.is_stale()
