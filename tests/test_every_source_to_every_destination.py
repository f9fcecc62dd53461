"""Every kind of source goes to every destination, and another library reads it back.

Each tensor is larger than an upload's part, a download's range and a copy's scratch buffer. Those
that are read in wide bands are larger than a band too.
"""

import io
import json
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp

import float_array as fa
from float_array.channel.store.backend import _COMMITTERS
from float_array.formats.registry import FORMATS
from float_array.sources.base import MAX_BLOCK_BYTES, Source
from float_array.sources.scan import TRANSFER_BYTES
from float_array.storage.remote import multipart, prefetch
from tests.arrays.test_conformance import Minimal
from tests.frameworks.gpus import ModelGpu
from tests.support import ROOT, same_bits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*single process")]

rng = np.random.default_rng(0)
VALUES = rng.integers(-8, 8, (1040, 2048)).astype(np.float32)  # so that all arithmetic is exact
WIDE = rng.random((2080, 4096), np.float32)

# The kinds that cannot be saved from one process, and the test that covers each instead.
ELSEWHERE = {
    "Donated": "tests/ops/test_donation.py",  # has no values
    "_HostStagedTensor": "tests/frameworks/test_gpu.py",
    "Sharded": "tests/checkpoints/distributed/checks.py",
    "Remote": "tests/workers/test_dask.py",
    "Packed": "tests/formats/test_safetensors.py",  # is saved as its bytes, a FileTensor
}


def from_files(folder):
    fa.save({"x": VALUES, "t": VALUES.T, "wide": WIDE}, folder / "plain")
    plain = fa.load(folder / "plain")
    tensor = torch.from_numpy(VALUES)
    torch.save({"gaps": tensor.repeat_interleave(2, 1)[:, ::2]}, folder / "x.pt")
    np.savez(folder / "x.npz", swapped=VALUES.astype(">f4"), fortran=np.asfortranarray(VALUES))
    dcp.save({"x": tensor}, checkpoint_id=folder / "dcp", no_dist=True)
    with fa.Channel(folder / "run", deltas=True) as channel:
        channel.publish({"x": np.where(np.arange(2048) == 7, 0, VALUES)})
        channel.publish({"x": VALUES})
    np.save(folder / "x.npy", VALUES)
    blocks = gguf.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0)
    writer = gguf.GGUFWriter(folder / "x.gguf", "test")
    writer.add_tensor("x", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    order = rng.permutation(len(VALUES))
    return {
        "loaded": (plain["x"], VALUES),
        "transposed file": (plain["wide"].T, WIDE.T),
        "reshaped transpose": (plain["t"].T.reshape(2080, -1), VALUES.reshape(2080, -1)),
        "gathered": (plain["x"][order], VALUES[order]),
        "joined": (fa.concatenate([plain["t"].T[:, :99], VALUES[:, 99:]], 1), VALUES),
        "strided file": (fa.load(folder / "x.pt")["gaps"], VALUES),
        **{name: (x, VALUES) for name, x in fa.load(folder / "x.npz").items()},
        "distributed": (fa.load(folder / "dcp")["x"], VALUES),
        "delta": (fa.load(folder / "run")["x"], VALUES),
        "memmap": (fa.chunked(np.load(folder / "x.npy", "r")).T, VALUES.T),
        "gguf": (
            fa.load(folder / "x.gguf")["x"],
            gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0),
        ),
    }


def computed(remote):
    rows, columns = VALUES.shape
    unit = np.zeros_like(VALUES)
    unit[:, 0] = 1  # each row has the norm 1, which DoRA divides by
    lora = {"q.lora_A.weight": remote["x"][:2], "q.lora_B.weight": VALUES[:, :2]}
    dora = {**lora, "q.lora_B.weight": 0 * VALUES[:, :2], "q.lora_magnitude_vector": VALUES[:, 0]}
    codes = (VALUES + 8).astype(np.uint32).reshape(rows, -1, 8) << np.arange(0, 32, 4, np.uint32)
    packed = {
        "q.weight_packed": codes.sum(-1, np.uint32).view(np.int32),
        "q.weight_scale": np.full((rows, columns // 128), 2, np.float32),
        "q.weight_shape": np.array(VALUES.shape),
    }
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = {"r": 2, "lora_alpha": 2}
    return {
        "blockwise": (fa.chunked(VALUES).T * 2, VALUES.T * 2),
        "callback": (fa.from_chunks(VALUES.__getitem__, VALUES.shape).T, VALUES.T),
        "product": (fa.chunked(VALUES[:, :4]) @ VALUES[:4], VALUES[:, :4] @ VALUES[:4]),
        "lora": (
            fa.apply_lora({"q.weight": VALUES}, lora, config=config)["q.weight"],
            VALUES + VALUES[:, :2] @ VALUES[:2],
        ),
        "dora": (
            fa.apply_lora({"q.weight": unit}, dora, config=config | {"use_dora": True})["q.weight"],
            unit * VALUES[:, :1],
        ),
        "int4": (
            fa.dequantize(packed, "float32", config=scheme | {"config_groups": {"0": group}})[
                "q.weight"
            ],
            2 * VALUES,
        ),
        "slerp": (fa.merge([{"x": VALUES}, {"x": VALUES}], "slerp")["x"], VALUES),
    }


@pytest.fixture(scope="module")
def sources(tmp_path_factory, _server):
    """By name, an array and the values that NumPy gives for it."""
    url = "s3://bucket/every-source"
    fa.save({"x": VALUES, "wide": WIDE}, url, storage_options=_server.options)
    remote = fa.load(url, storage_options=_server.options)
    with pytest.MonkeyPatch.context() as patch:
        on_gpu = fa.asarray(ModelGpu(patch).put(torch.from_numpy(VALUES).T))
        yield {
            "memory": (fa.FloatBuffer(VALUES), VALUES),
            "strided": (fa.asarray(VALUES.repeat(2, 0)[::-2].T), VALUES[::-1].T),
            "tensor": (fa.asarray(torch.from_numpy(VALUES).T), VALUES.T),
            "gpu": (on_gpu, VALUES.T),
            "third party": (fa.asarray(Minimal(VALUES.T)), VALUES.T),
            "pending": (fa.submit(np.transpose, VALUES, returns=VALUES.T), VALUES.T),
            "remote": (remote["x"], VALUES),
            "transposed remote": (remote["wide"].T, WIDE.T),
            **from_files(tmp_path_factory.mktemp("sources")),
            **computed(remote),
        }


def kinds_in(thing, seen):
    if isinstance(thing, list | tuple):
        for each in thing:
            kinds_in(each, seen)
    elif isinstance(thing, Source) and id(thing) not in seen:
        seen[id(thing)] = thing
        kinds_in([*vars(thing).values(), thing.resolve_nowait()], seen)
    return seen


def subclasses(kind):
    return {x for inner in kind.__subclasses__() for x in {inner, *subclasses(inner)}}


def test_no_kind_of_source_is_left_out(sources):
    for path in (ROOT / "src").rglob("[a-z]*.py"):
        if re.search(r"^class .*\)", path.read_text(), re.MULTILINE):
            import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    found = kinds_in([array._fa_source for array, _ in sources.values()], {}).values()
    covered = {kind for source in found for kind in type(source).__mro__}
    ours = {kind for kind in subclasses(Source) if kind.__module__.startswith("float_array.")}
    assert {kind.__name__ for kind in ours - covered} == set(ELSEWHERE)
    assert VALUES.nbytes > max(multipart._PART_BYTES, prefetch.RANGE_BYTES, TRANSFER_BYTES)
    assert WIDE.nbytes > max(MAX_BLOCK_BYTES, multipart._SENDING_BYTES)


READERS = {
    "safetensors": safetensors.numpy.load,
    "torch": lambda content: torch.load(io.BytesIO(content), weights_only=True),
    "npz": lambda content: np.load(io.BytesIO(content)),
}
WRITTEN = [row for row in FORMATS if row.write]
PLACES = {"LocalStore": "disk", "BucketStore": "bucket"}


def check(found, sources):
    assert sorted(found) == sorted(sources)
    for name, (_, expected) in sources.items():
        try:
            same_bits(found[name], expected)
        except AssertionError as error:
            raise AssertionError(f"{name} has wrong values") from error


def arrays(sources):
    return {name: array for name, (array, _) in sources.items()}


@pytest.fixture
def place(request, tmp_path, server, bucket):
    """A folder, and a function that reads a file of it without the library."""
    if request.param == "disk":
        return tmp_path, lambda name: (tmp_path / name).read_bytes()
    request.addfinalizer(lambda: server.delete_under(bucket))
    return bucket, lambda name: server.ask("GET", f"/{bucket[5:]}/{name}")


def read_shards(read, folder):
    shards = json.loads(read(f"{folder}/model.safetensors.index.json"))["weight_map"].values()
    return {
        k: x for n in {*shards} for k, x in safetensors.numpy.load(read(f"{folder}/{n}")).items()
    }


@pytest.mark.parametrize("place", PLACES.values(), indirect=True)
@pytest.mark.parametrize("row", WRITTEN, ids=lambda row: row.name)
def test_to_a_file_of_each_format(sources, row, place):
    fa.save(arrays(sources), f"{place[0]}/x{row.suffixes[0]}")
    check(READERS[row.name](place[1](f"x{row.suffixes[0]}")), sources)


def test_to_a_file_object(sources):
    fa.save(arrays(sources), stream := io.BytesIO())
    check(safetensors.numpy.load(stream.getvalue()), sources)


@pytest.mark.parametrize("place", [PLACES[kind.__name__] for kind in _COMMITTERS], indirect=True)
def test_to_the_shards_of_a_channel(sources, place):
    with fa.Channel(place[0], max_shard_size="40MB") as channel:
        channel.publish(arrays(sources))
    check(read_shards(place[1], "0"), sources)
    check(channel.get().weights, sources)  # which tests the checksums that were written


def test_to_a_delta(sources, tmp_path):
    before = {
        name: np.where(rng.random(x.shape[1]) < 0.01, 0, x) for name, (_, x) in sources.items()
    }
    with fa.Channel(tmp_path, deltas=True) as channel:
        channel.publish(before).result()
        channel.publish(arrays(sources))
    assert sorted(os.listdir(tmp_path / "1")) == [".channel.json", "model.delta"]
    check(channel.get().weights, sources)


def test_to_a_channel_in_memory(sources):
    with fa.Channel(keep=1) as channel:
        for _ in range(3):  # the third is copied into the first's segment
            channel.publish(arrays(sources)).result()
            check(channel.get().weights, sources)


def save_with_numpy(weights, path):
    np.savez(path, **weights)


def test_to_shared_memory_and_a_worker(sources, tmp_path):
    check(fa.to_shared_memory(arrays(sources)), sources)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        fa.submit(save_with_numpy, arrays(sources), tmp_path / "x.npz", executor=pool).result()
    check(np.load(tmp_path / "x.npz"), sources)


def test_to_ranks(sources, tmp_path, monkeypatch):
    """One rank, for the path that each rank takes. tests/ranks has several."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fa.save(arrays(sources), tmp_path, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    check(safetensors.numpy.load_file(tmp_path / "model.safetensors"), sources)
