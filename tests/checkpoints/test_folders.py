import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from tests.checkpoints.samples import version
from tests.platforms import posix_only
from tests.support import same_weights

UNET = "diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(root, files):
    """Write files. A number means that version of the weights, and other values become JSON."""
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            fa.save(version(content), "new.safetensors")
            os.rename("new.safetensors", path)
        else:
            path.write_text(json.dumps(content))


def files_in(root):
    return {path.relative_to(root).as_posix() for path in Path(root).rglob("*") if path.is_file()}


@pytest.mark.parametrize("path", ["ftp://b/x", Path("sftp://b/x"), "zip::ftp://me:secret@b/x"])
def test_a_url_is_refused_with_nothing_made_and_nothing_of_it_shown(path):
    for call in (fa.load, lambda path: fa.save(version(1), path)):
        with pytest.raises(fa.FormatError, match="not a supported URL scheme") as caught:
            call(path)
        assert "secret" not in str(caught.value)
    assert not os.listdir()


def test_a_file_url_is_a_local_path(tmp_path):
    fa.save(version(1), (tmp_path / "a b").as_uri())
    same_weights(fa.load((tmp_path / "a b").as_uri()), version(1))
    assert os.listdir() == ["a b"]


@pytest.mark.parametrize("name", ["x.msgpack", "x.keras", "x.pth.tar", "x.safetensors.gz"])
def test_the_suffix_of_another_format_is_refused(name):
    with pytest.raises(fa.FormatError, match="cannot be written"):
        fa.save(version(1), name)
    assert not os.listdir()


@pytest.mark.parametrize("blob", ["models--us--m/blobs/1", f"blobs/ab/{'ab' * 32}"])
@posix_only("creates symlinks")
def test_the_hubs_cache_is_never_written_through(blob):
    fill(".", {blob: 1})
    for folder in (snapshot := "models--us--m/snapshots/c"), "mine":
        os.makedirs(folder)
        os.symlink(os.path.abspath(blob), f"{folder}/model.safetensors")
    os.symlink(snapshot, "link")
    for path in (snapshot, f"{snapshot}/new.safetensors", "link", blob):
        with pytest.raises(fa.FormatError, match="cache"):
            fa.save(version(2), path)
    fa.save(version(2), "mine")
    same_weights(fa.load("mine"), version(2))
    same_weights(fa.load(blob), version(1))


def test_a_variants_index_has_either_name_and_a_save_leaves_only_one():
    names = ["model.safetensors.index.fp16.json", "model.fp16.safetensors.index.json"]
    saves = [("model.fp16.safetensors", 0), (names[1], 1), (names[0], 0), (names[1], 1)]
    for number, (name, index) in enumerate(saves):
        fa.save(version(number), f"m/{name}", max_shard_size=128)
        assert files_in("m") & {*names} == {names[index]} and len(files_in("m")) == 3
        for path in ("", "model.fp16.safetensors", *names):
            same_weights(fa.load(f"m/{path}"), version(number))


@pytest.mark.parametrize("name", [UNET, "adapter_model.bin"])
def test_a_librarys_own_file_is_preferred_to_its_variants_and_is_what_a_save_replaces(name):
    fill("m", {name: 1, name.replace(".", ".fp16."): 2, "head.safetensors": 3})
    same_weights(fa.load("m"), version(1))
    fa.save(version(4), "m")
    same_weights(fa.load("m"), version(4))
    assert "model.safetensors" not in files_in("m")


def test_the_checkpoint_that_a_config_names_wins_and_the_config_follows_a_save():
    config = {"transformers_weights": "own.safetensors"}
    fill("m", {"config.json": config, "own.safetensors": 1, "model.safetensors": 2})
    same_weights(fa.load("m"), version(1))
    fa.save(version(3), "out", side_files_from="m", max_shard_size=128)
    same_weights(fa.load("out"), version(3))
    assert "own.safetensors.index.json" in Path("out/config.json").read_text()
    fa.save(version(4), "out")
    assert json.loads(Path("out/config.json").read_text()) == config
    assert files_in("out") == {"config.json", "own.safetensors"}


def test_side_files_bring_the_name_the_subfolders_and_the_licence_and_the_rest_is_named():
    wanted = ["config.json", "LICENSE", "README.md", "tokenizer.model.v3", "templates/a.jinja"]
    left = {"data.parquet": [], "head.safetensors": 2, "onnx/model.onnx": [], "onnx/c.json": []}
    fill("m", {UNET: 1, "diffusion_pytorch_model.bin": 1} | dict.fromkeys(wanted, "") | left)
    fill("out", {"model.safetensors": 3})
    with pytest.warns(UserWarning, match=r': "data.parquet", "head.safetensors", "onnx/"\.'):
        fa.save(version(4), "out", side_files_from="m")
    assert files_in("out") == {UNET, *wanted}


def test_a_sentence_transformers_head_is_named_by_load_and_copied_with_the_side_files():
    modules = [{"path": "1_Pooling", "type": "x.Pooling"}, {"path": "2_Dense", "type": "x.Dense"}]
    files = {"modules.json": modules, "1_Pooling/config.json": {}, "2_Dense/model.safetensors": 2}
    fill("m", files | {"model.safetensors": 1})
    with pytest.warns(UserWarning, match=r'skipped: "2_Dense" \(a module\)\.'):
        fa.save(fa.load("m"), "out", side_files_from="m")
    assert files_in("out") == files_in("m")


def test_a_pipeline_names_its_parts():
    fill("m", {"model_index.json": {"unet": ["a", "b"], "none": [None, None]}, f"unet/{UNET}": 1})
    with pytest.raises(FileNotFoundError, match='Name one of "unet" in'):
        fa.load("m")


def test_a_tensor_that_the_index_omits_is_named():
    fill("m", {"one": 1, "model.safetensors.index.json": {"weight_map": {"h.0.w": "one"}}})
    with pytest.warns(UserWarning, match=r'"h.1.w" \(in one\)'):
        assert list(fa.load("m")) == ["h.0.w"]


def test_an_index_that_load_would_refuse_is_not_written(monkeypatch):
    monkeypatch.setattr("float_array.checkpoints.save_plan.MAX_HEADER_BYTES", 200)
    with pytest.raises(fa.FormatError, match="The index would take"):
        fa.save(version(1), "m", max_shard_size=64)
    assert not os.listdir()


@pytest.mark.parametrize("limit", [None, 128])
@posix_only("replaces os.pwrite")
def test_a_lack_of_space_states_the_bytes_needed(limit, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    weights = {"a": np.ones(100), "b": np.ones(100)}
    fa.save(weights, "fits", max_shard_size=limit)
    size = sum(path.stat().st_size for path in Path("fits").iterdir())
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match=f"No space.* needs {size} bytes"):
        fa.save(weights, "m", max_shard_size=limit)
