"""Reading torch distributed checkpoints. tests/checkpoints/distributed uses real ranks."""

import io
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo

import float_array as fa
from float_array.cli.main import main
from float_array.formats.torch import dcp_metadata
from float_array.sources.concat import covers_once, region_at
from tests.support import random_view, run_python, same_bits, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


def write_chunks(folder, x, regions, change=lambda metadata: None):
    """Save `x` under the name "w", with each chunk in the file of a different rank."""
    folder.mkdir(exist_ok=True)
    chunks, stored = [], {}
    for rank, (corner, sizes) in enumerate(regions):
        chunk, stream = x[region_at(corner, sizes)].clone(), io.BytesIO()
        torch.save(chunk.mT.contiguous().mT if rank % 2 and x.ndim > 1 else chunk, stream)
        (folder / f"__{rank}_0.distcp").write_bytes(stream.getvalue())
        chunks.append(meta.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)))
        info = _StorageInfo(f"__{rank}_0.distcp", 0, stream.tell())
        stored[meta.MetadataIndex("w", corner)] = info
    entry = meta.TensorStorageMetadata(meta.TensorProperties(x.dtype), x.shape, chunks)
    change(metadata := meta.Metadata({"w": entry}, {"w": ("w",)}, stored))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


def random_chunks(rng, corner, sizes, depth=3):
    if not depth or not sizes:
        return [(corner, sizes)]
    axis = rng.integers(len(sizes))
    cut = int(rng.integers(sizes[axis] + 1))
    if cut in (0, sizes[axis]):
        return [(corner, sizes)]

    def with_(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    second = with_(corner, corner[axis] + cut), with_(sizes, sizes[axis] - cut)
    halves = [(corner, with_(sizes, cut)), second]
    return [chunk for half in halves for chunk in random_chunks(rng, *half, depth - 1)]


X = torch.arange(24.0).reshape(4, 6)
HALVES = [((0, 0), (2, 6)), ((2, 0), (2, 6))]


@pytest.mark.parametrize("seed", range(20))
def test_any_view_of_a_tensor_in_any_chunks_equals_numpys(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 9, rng.integers(4)).tolist())
    x = np.asarray(rng.random(shape), np.float32)
    regions = random_chunks(rng, (0,) * len(shape), shape)
    write_chunks(tmp_path, torch.from_numpy(x), regions)
    for _ in range(5):
        view = random_view(rng, shape)
        same_bits(view(fa.load(tmp_path)["w"]), view(x))
    same_bits(fa.load(tmp_path, mmap=False)["w"], x)


def test_regions_count_as_a_cover_only_if_counting_each_element_agrees():
    rng = np.random.default_rng(0)
    verdicts = set()
    for _ in range(300):
        regions = random_chunks(rng, (0, 0), (4, 5))
        if rng.random() < 0.7:  # the same volume, at another position
            regions[0] = tuple(rng.integers(3, size=2).tolist()), regions[0][1]
        counts = np.zeros((8, 8), int)
        for bounds in regions:
            counts[region_at(*bounds)] += 1
        verdicts.add(expected := bool((counts[:4, :5] == 1).all() and counts.sum() == 20))
        assert covers_once([region_at(*bounds) for bounds in regions], (4, 5)) == expected
    assert verdicts == {True, False}


@pytest.mark.slow
def test_a_training_state_comes_back_as_its_tree_with_no_torch(tmp_path):
    state = {
        "model": {"a.weight": X.T, "empty": torch.ones(0, 2), "mask": X > 3},
        "optim": {
            "state": {"a.weight": {"step": torch.tensor(3.0), "m": X.bfloat16()}},
            "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["a.weight"], "x": None}],
        },
        "both": [X[0], 5, (X[1], "text")],
        "step": 7,
    }
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    loaded, expected = fa.load(tmp_path), fa.WeightMap.from_nested(state)
    same_weights(loaded, expected)
    assert loaded.metadata == expected.metadata
    run_python("fa.load(sys.argv[1]).data(); assert 'torch' not in sys.modules", tmp_path)


def test_no_code_runs_from_the_metadata_or_from_a_value(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    dcp.save({"w": X, "hook": Touch()}, checkpoint_id=tmp_path / "a", no_dist=True)
    with pytest.warns(UserWarning, match='skipped: "hook"'):
        assert list(fa.load(tmp_path / "a")) == ["w"]
    write_chunks(tmp_path / "b", X, HALVES, lambda m: setattr(m, "storage_meta", Touch()))
    same_bits(fa.load(tmp_path / "b")["w"], X)
    assert not (tmp_path / "touched").exists()


def test_a_slice_opens_only_its_own_chunks_and_a_bad_chunk_is_named(tmp_path):
    last = write_chunks(tmp_path, X, HALVES) / "__1_0.distcp"
    last.write_bytes(bytes(last.stat().st_size))
    w = fa.load(tmp_path)["w"]
    same_bits(w[:2], X[:2])
    with pytest.raises(fa.FormatError, match=r'chunk of "w" in .*__1_0.distcp is damaged'):
        w.data()


def stored(**fields):
    return lambda metadata: vars(next(iter(metadata.storage_data.values()))).update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.state_dict_metadata["w"].chunks.pop(), "do not cover it exactly once"),
        (lambda m: m.storage_data.popitem(), 'does not say where a shard of "w" is stored'),
        (lambda m: m.planner_data.update(w=(0, "w")), "no valid path"),
        (lambda m: setattr(m.state_dict_metadata["w"].properties, "dtype", torch.int32), "says"),
        (stored(relative_path="../__0_0.distcp"), "in another folder"),
        (stored(relative_path="__7_0.distcp"), '"__7_0.distcp", which is missing'),
        (stored(relative_path="__1_0.distcp"), "overlaps"),
        (stored(length=1 << 20), "__0_0.distcp is truncated"),
        (stored(transform_descriptors=["stream.zstd/1"]), "ZStandard"),
    ],
)
def test_metadata_that_does_not_fit_its_files_is_refused(tmp_path, change, message):
    with pytest.raises(fa.FormatError, match=message):
        fa.load(write_chunks(tmp_path, X, HALVES, change)).data()


def test_a_folder_without_its_hidden_metadata_says_so(tmp_path):
    (write_chunks(tmp_path, X, HALVES) / ".metadata").unlink()
    with pytest.raises(fa.FormatError, match=r"no \.metadata"):
        fa.load(tmp_path)


@pytest.mark.parametrize("limit", ["MAX_DCP_METADATA_BYTES", "MAX_DCP_METADATA_STEPS"])
def test_metadata_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(dcp_metadata, limit, 50)
    with pytest.raises(fa.FormatError, match="over the limit of 50"):
        fa.load(write_chunks(tmp_path, X, HALVES))


def test_convert_makes_a_model_folder_of_it_with_its_config_and_no_warning(tmp_path, capsys):
    run = write_chunks(tmp_path / "run", X, HALVES)
    (run / "config.json").write_text("{}")
    assert main(["convert", str(run), str(tmp_path / "model"), "--dtype", "bfloat16"]) == 0
    assert "distcp" not in capsys.readouterr().err
    assert {p.name for p in (tmp_path / "model").iterdir()} == {"config.json", "model.safetensors"}
    same_weights(fa.load(tmp_path / "model"), fa.WeightMap({"w": X.bfloat16()}))


def test_workers_read_its_chunks_themselves(tmp_path):
    weights = fa.load(write_chunks(tmp_path / "run", X, HALVES))
    weights["w"][0].data()  # one chunk is open, and one is not
    with ProcessPoolExecutor(1) as pool:
        fa.save(weights, tmp_path / "model", executor=pool)
    same_bits(fa.load(tmp_path / "model")["w"], X)


@pytest.mark.filterwarnings("ignore:.*single process")
def test_chunks_that_are_stored_as_safetensors_are_read(tmp_path):
    tensors = {"w": torch.rand(2, 3), "b": torch.rand(3).bfloat16()}
    kind = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=kind)
    dcp.save({**tensors, "step": 3}, storage_writer=writer, no_dist=True)
    assert fa.digest(fa.load(tmp_path).select("w", "b").data()) == fa.digest(tensors)
    assert fa.load(tmp_path).to_nested()["step"] == 3
