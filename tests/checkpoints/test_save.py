import errno
import itertools
import json
import os
import stat
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import float_array as fa
from float_array.checkpoints.destination import parse_size
from tests.checkpoints.samples import random_bits, version
from tests.platforms import WINDOWS, posix_only
from tests.support import run_python, same_bits, same_weights

INDEX = "model.safetensors.index.json"
LIMITS = [None, 128, 64]  # one file, two shards, and four


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_values_are_written_in_logical_order_whatever_the_strides(tmp_path):
    x = random_bits("float32", (700, 900))
    weights = {"t": x.T, "back": x[::-1, ::-3], "wide": np.broadcast_to(x[0], (400, 900))}
    weights |= {"swapped": x.astype(">f4"), "f": np.asfortranarray(x.reshape(7, 100, 900))}
    fa.save(weights, tmp_path / "a.safetensors")
    expected = weights | {"swapped": x.astype(">f4").astype("<f4")}
    same_weights(safetensors.numpy.load_file(tmp_path / "a.safetensors"), expected)


@pytest.mark.parametrize("limit", LIMITS)
def test_every_name_of_tied_weights_is_written(limit, tmp_path):
    tied = dict.fromkeys(["wte", "lm_head"], fa.asarray(np.arange(16.0)))
    fa.save(tied, tmp_path, max_shard_size=limit)
    same_weights(fa.load(tmp_path), tied)


@pytest.mark.parametrize("limit", LIMITS)
def test_the_same_content_gives_the_same_bytes(limit, tmp_path):
    fa.save(version(1), tmp_path / "a", metadata={"x": "1", "y": "2"}, max_shard_size=limit)
    other = {name: array[::-1] for name, array in reversed(fa.load(tmp_path / "a").items())}
    fa.save(version(9), tmp_path / "b", max_shard_size=128)
    fa.save(other, tmp_path / "b", metadata={"y": "2", "x": "1"}, max_shard_size=limit)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_pending_arrays_are_waited_for_and_a_failed_one_leaves_the_old_version(tmp_path):
    fa.save({"a": fa.submit(np.ones, 3, returns=fa.Spec(3, "float64"))}, tmp_path)
    before = contents(tmp_path)
    (future := Future()).set_exception(KeyError("lost"))
    lazy = fa.from_chunks(lambda _: {}["lost"], (3,))
    for bad, limit in itertools.product([fa.DeferredFloatArray(future, (3,)), lazy], LIMITS):
        with pytest.raises(KeyError, match="lost"):
            fa.save(version(1) | {"z": bad}, tmp_path, max_shard_size=limit)
        assert contents(tmp_path) == before
    same_bits(fa.load(tmp_path)["a"], np.ones(3))


@pytest.mark.parametrize(("name", "limit"), [("a", None), ("a", 8), ("a.npz", None)])
def test_a_nested_tree_comes_back_exactly(name, limit, tmp_path):
    plain = {"groups": [{"lr": 1e-3, "betas": (0.9, 0.99), "on": True, "max": float("inf")}]}
    plain |= {"name": "é", 7: None, "empty": {}, "big": 1 << 100}
    fa.save({"state": {0: [np.ones(2), np.int8(3)]}} | plain, tmp_path / name, max_shard_size=limit)
    weights = fa.load(tmp_path / name)
    assert list(weights) == ["state.0.0", "state.0.1"]
    tree = weights.to_nested()
    ones, three = tree.pop("state")[0]
    same_bits(ones, np.ones(2))
    same_bits(three, np.int8(3))
    assert repr(tree) == repr(plain)


def test_shards_keep_to_their_limit_and_have_the_index_that_other_readers_need(tmp_path):
    weights = version(1, count=11) | {"h.5.big": np.ones(100)}
    fa.save(weights, tmp_path, max_shard_size="0.2kB")
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"] == {"total_size": sum(x.nbytes for x in weights.values())}
    names = [f"model-0000{i}-of-00005.safetensors" for i in range(1, 6)]
    assert sorted(contents(tmp_path)) == [*names, INDEX]
    for name in names:
        shard = safetensors.numpy.load_file(tmp_path / name)
        assert len(shard) == 1 or sum(x.nbytes for x in shard.values()) <= 200
        same_weights(shard, {k: weights[k] for k, v in index["weight_map"].items() if v == name})


def test_sizes_are_numbers_or_text():
    sizes = [5, 5e9, np.int64(7), "5GB", " 1.5 kib ", "100M", "12", "3B"]
    assert list(map(parse_size, sizes)) == [5, 5e9, 7, 5e9, 1536, 1e8, 12, 3]
    for bad in (
        0,
        -1,
        "",
        "GB",
        "5XB",
        "-1MB",
        "1,5GB",
        "0.1",
        float("inf"),
        float("nan"),
        "9" * 400,
    ):
        with pytest.raises(ValueError, match="is not a size"):
            parse_size(bad)


@pytest.mark.parametrize(
    ("path", "limit", "made"),
    [
        ("new/deep", None, ["new/deep/model.safetensors"]),
        ("llama-3.1", None, ["llama-3.1/model.safetensors"]),
        ("x.pt/", None, ["x.pt/model.safetensors"]),
        ("new/x.safetensors", 999, ["new/x.safetensors"]),
        ("x.safetensors.tmp", None, ["x.safetensors.tmp"]),
        ("x.NPZ", None, ["x.NPZ"]),
        ("x.st.index.json", None, ["x-00001-of-00001.st", "x.st.index.json"]),
    ],
)
def test_a_path_means_a_file_or_a_folder_and_loads_as_it_was_saved(path, limit, made, tmp_path):
    fa.save(version(1), f"{tmp_path}/{path}", max_shard_size=limit)
    assert (
        sorted(p.relative_to(tmp_path).as_posix() for p in tmp_path.rglob("*") if p.is_file())
        == made
    )
    same_weights(fa.load(f"{tmp_path}/{path}"), version(1))


@pytest.mark.parametrize(
    ("weights", "path", "options", "error", "message"),
    [
        (version(1), "x.gguf", {}, fa.FormatError, "cannot be written"),
        (version(1), "x.bin.index.json", {}, fa.FormatError, "one stream"),
        ({}, INDEX, {}, fa.FormatError, "at least one array"),
        (np.ones(2), "x", {}, fa.DTypeError, "For one array"),
        ({"a": {"b": object()}}, "x", {}, fa.DTypeError, '"a.b"'),
        (version(1), "x", {"metadata": {"step": 1}}, fa.DTypeError, '"step" maps str to int'),
        (version(1), "x", {"side_files_from": "absent"}, FileNotFoundError, "absent"),
    ],
)
def test_a_bad_call_is_refused_at_once_and_writes_nothing(
    weights, path, options, error, message, tmp_path
):
    for save in (fa.save, fa.save_async):
        with pytest.raises(error, match=message):
            save(weights, tmp_path / path, **options)
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "a+b.safetensors.v-1", "bare"])
def test_a_save_removes_the_shards_that_it_replaces_and_no_other_file(name, tmp_path):
    others = {"other-00001-of-00002.safetensors": b"1", "notes.txt": b"2"}
    for other, content in (others | {name: b""}).items():
        (tmp_path / other).write_bytes(content)
    for number, (limit, count) in enumerate([(64, 5), (128, 3), (128, 3), (999, 1)]):
        fa.save(version(number), tmp_path / name, max_shard_size=limit)
        assert len(contents(tmp_path)) == 2 + count and others.items() <= contents(tmp_path).items()
        same_weights(fa.load(tmp_path / name), version(number))


@pytest.mark.parametrize(("before", "after"), list(itertools.product(LIMITS, LIMITS)))
def test_saving_over_the_source_works_and_the_old_arrays_keep_their_values(before, after, tmp_path):
    fa.save(version(1), tmp_path, max_shard_size=before)
    old = fa.load(tmp_path)
    doubled = old.map(lambda _, x: fa.blockwise(lambda values: 2 * values, x))
    fa.save(doubled, tmp_path, max_shard_size=after)
    same_weights(fa.load(tmp_path), {name: 2 * x for name, x in version(1).items()})
    same_weights(old, version(1))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), list(itertools.product(LIMITS[:2], LIMITS)))
def test_a_disk_that_fills_at_any_step_leaves_a_whole_version(before, after, tmp_path, monkeypatch):
    left = [-1]

    def failing(real):
        def call(*args, **options):
            if not left[0]:
                raise OSError(errno.ENOSPC, "No space left on device")
            left[0] -= 1
            return real(*args, **options)

        return call

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name in {"mkdir", "pwrite", "fsync", "link", "replace"} & {*dir(os)}:
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    outcomes = []
    for steps in itertools.count():
        left[0] = -1
        fa.save(version(1), tmp_path, max_shard_size=before)
        old = contents(tmp_path)
        assert len(old) == (3 if before else 1)
        left[0] = steps
        try:
            fa.save(version(2), tmp_path, max_shard_size=after)
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC and tmp_path.name in str(error)
        outcomes.append(int(fa.load(tmp_path)["h.0.w"][0]) // 100)
        same_weights(fa.load(tmp_path), version(outcomes[-1]))
        assert not list(tmp_path.glob(".*"))
    assert outcomes == sorted(outcomes) and outcomes.count(1) > (3 if WINDOWS else 5)


@pytest.mark.slow
@posix_only("limits the file size")
def test_a_write_that_the_system_cuts_off_is_an_error_that_names_the_file(tmp_path):
    code = """
        import os, pytest, resource
        os.chdir(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        for name in ("a.npz", "a.safetensors"):
            fa.save({"a": np.ones(3)}, name)
            with pytest.raises(OSError, match=f"too large.*{name}"):
                fa.save({"a": np.ones(1 << 16)}, name)
            assert fa.load(name)["a"].shape == (3,)
        assert len(os.listdir()) == 2
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize(("name", "limit"), [("a", None), ("a", 128), ("a/a.npz", None)])
@posix_only("expects one rename for each file")
def test_each_file_is_on_the_disk_before_its_name_is_and_the_name_before_save_returns(
    name, limit, tmp_path, monkeypatch
):
    synced, unsynced_names = set(), []
    fsync, replace = os.fsync, os.replace

    def noting_fsync(fd):
        fsync(fd)
        synced.add(os.fstat(fd).st_ino)
        if os.path.samestat(os.fstat(fd), tmp_path.stat()):
            synced.add("the new folder")
        elif stat.S_ISDIR(os.fstat(fd).st_mode):
            unsynced_names.clear()

    def checking_replace(source, target):
        assert os.stat(source).st_ino in synced and "the new folder" in synced
        assert not (target.endswith(INDEX) and unsynced_names)
        synced.remove(os.stat(source).st_ino)
        replace(source, target)
        unsynced_names.append(target)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", checking_replace)
    for number in (1, 2):
        fa.save(version(number), tmp_path / name, max_shard_size=limit)
        assert not unsynced_names


def test_shards_are_replaced_on_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "No links here")

    monkeypatch.setattr(os, "link", refuse)
    for number in range(4):
        fa.save(version(number), tmp_path, max_shard_size=128)
        same_weights(fa.load(tmp_path), version(number))
        assert len(contents(tmp_path)) == 3


@pytest.mark.slow
def test_savers_in_several_processes_commit_one_at_a_time(tmp_path):
    code = """
        for i in range(15):
            weights = {name: np.full(8, int(sys.argv[2])) for name in "abcd"}
            fa.save(weights, sys.argv[1], max_shard_size=[None, 64, 128][i % 3])
            loaded = fa.load(sys.argv[1])
            assert len(loaded) == 4 and len({int(x[0]) for x in loaded.values()}) == 1
    """
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda number: run_python(code, tmp_path, number), range(3)))
    assert len(contents(tmp_path)) == 3


@pytest.mark.parametrize(("before", "after"), list(itertools.product(LIMITS, LIMITS)))
@posix_only("sets file modes")
def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(before, after, tmp_path):
    usual = os.umask(0o027)
    try:
        fa.save(version(1), folder := tmp_path / "a", max_shard_size=before)
    finally:
        os.umask(usual)
    assert {mode(file) for file in folder.iterdir()} == {0o640} and mode(folder) == 0o750
    for file in folder.iterdir():
        file.chmod(0o606)
    fa.save(version(2), folder, max_shard_size=after)
    assert {mode(file) for file in folder.iterdir()} == {0o606}


@pytest.mark.slow
@posix_only("sets file modes")
def test_a_read_only_file_or_folder_is_refused_as_by_a_plain_write():
    code = """
        import os, pytest
        os.chdir(sys.argv[1])
        fa.save({"a": np.ones(1)}, "warm-up")
        fa.load("warm-up")
        os.chmod(".", 0o777)
        if os.geteuid() == 0:  # root ignores file modes
            os.seteuid(65534)
        fa.save({"a": np.ones(1)}, "model")
        os.chmod("model/model.safetensors", 0o444)
        os.mkdir("shut", 0o555)
        for path, limit in [("model", None), ("model", 1), ("shut", None)]:
            with pytest.raises(PermissionError, match=path):
                fa.save({"a": np.ones(2), "b": np.ones(2)}, path, max_shard_size=limit)
        assert os.listdir("model") == ["model.safetensors"] and len(fa.load("model")) == 1
    """
    with tempfile.TemporaryDirectory() as folder:  # other users cannot enter pytest's folder
        run_python(code, folder)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
@posix_only("creates symlinks")
def test_a_save_goes_through_a_symlink_even_a_dangling_one(suffix, tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / f"latest{suffix}").symlink_to("store/blob")
    for number in (1, 2):
        fa.save(version(number), link)
        assert link.is_symlink()
        same_weights(fa.load(tmp_path / "store" / "blob"), version(number))


@posix_only("creates symlinks")
def test_shards_go_through_a_symlink_to_a_folder(tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "latest").symlink_to("store")
    fa.save(version(1), link, max_shard_size=128)
    assert link.is_symlink()
    same_weights(fa.load(tmp_path / "store"), version(1))


@posix_only("creates a named pipe")
def test_what_is_not_a_regular_file_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        fa.save(version(1), pipe)
    assert pipe.is_fifo()


@posix_only("creates symlinks")
def test_side_files_come_along_but_weights_and_hidden_files_do_not(tmp_path):
    fa.save(version(1), source := tmp_path / "source", max_shard_size=128)
    wanted = {"config.json": b"{}", "merges.txt": b"a b", "spiece.model": b"\0"}
    for name, content in (wanted | {"pytorch_model.bin": b"", "._config.json": b""}).items():
        (tmp_path / name).write_bytes(content)
        (source / name).symlink_to(tmp_path / name)
    fa.save(version(2), out := tmp_path / "out", side_files_from=source)
    assert contents(out).keys() == {*wanted, "model.safetensors"}
    assert wanted.items() <= contents(out).items() and not (out / "config.json").is_symlink()
    fa.save(version(3), out, side_files_from=out)
    assert wanted.items() <= contents(out).items()


@pytest.mark.parametrize(("name", "limit"), [("a", None), ("a", 128), ("a.npz", None)])
def test_progress_is_shown_only_when_asked_for_and_reaches_the_end(name, limit, tmp_path, capsys):
    fa.save(version(1), tmp_path / name, max_shard_size=limit)
    assert capsys.readouterr() == ("", "")
    fa.save(version(1), tmp_path / name, max_shard_size=limit, progress=True)
    assert "256/256" in capsys.readouterr().err


def test_metadata_is_the_maps_own_with_the_given_on_top(tmp_path):
    weights = fa.WeightMap(version(1), {"a": "1", "b": "1"})
    fa.save(weights, tmp_path, metadata={"b": "2"}, max_shard_size=128)
    assert fa.load(tmp_path).metadata == {"format": "pt", "a": "1", "b": "2"}
    assert weights.metadata == {"a": "1", "b": "1"}
