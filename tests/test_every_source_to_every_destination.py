"""Every kind of source goes to every destination, and another library reads it back.

Each tensor is larger than an upload's part, a download's range and a copy's scratch buffer. The
transposed files are also larger than the largest block.
"""

import io
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import safetensors.numpy
import torch

import float_array as fa
from float_array.formats.registry import FORMATS
from float_array.sources.base import MAX_BLOCK_BYTES
from float_array.sources.scan import TRANSFER_BYTES
from float_array.storage.remote import object_writes, prefetch
from tests.arrays.test_conformance import Minimal
from tests.frameworks.gpus import ModelGpu
from tests.sources.kinds import BUILDERS, REMOTE_BUILDERS, kinds_missing_from, sources_in
from tests.support import file_tensor, same_bits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*single process")]

rng = np.random.default_rng(0)
VALUES = rng.integers(-8, 8, (1040, 2048)).astype(np.float32)  # so that all arithmetic is exact
LARGE = rng.random((2080, 4096), np.float32)

# The kinds that cannot be saved from one process, and the test that covers each instead.
ELSEWHERE = {
    "Donated": "tests/ops/test_donation.py",  # has no values
    "_HostStagedTensor": "tests/frameworks/test_gpu.py",
    "Sharded": "tests/checkpoints/distributed/checks.py",
    "ClusterSource": "tests/workers/test_dask.py",
    "Packed": "tests/formats/test_safetensors.py",  # is saved as its bytes, a FileTensor
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory, _server):
    """Return, by name, an array and the values that NumPy computes for it."""
    url, new_folder = "s3://bucket/every-source", tmp_path_factory.mktemp
    fa.save({"x": VALUES, "large": LARGE}, url, storage_options=_server.options)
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
            "transposed remote": (remote["large"].T, LARGE.T),
            "transposed file": (file_tensor(new_folder("large") / "x", LARGE).T, LARGE.T),
            **{name: build(VALUES, new_folder("source")) for name, build in BUILDERS.items()},
            **{name: build(VALUES, remote["x"]) for name, build in REMOTE_BUILDERS.items()},
        }


def test_every_kind_of_source_is_covered(sources):
    missing = kinds_missing_from(sources_in(*[array._fa_source for array, _ in sources.values()]))
    assert {kind.__name__ for kind in missing} == set(ELSEWHERE)
    assert VALUES.nbytes > max(object_writes._PART_BYTES, prefetch.RANGE_BYTES, TRANSFER_BYTES)
    assert LARGE.nbytes > max(MAX_BLOCK_BYTES, object_writes._SENDING_BYTES)


READERS = {
    "safetensors": safetensors.numpy.load,
    "torch": lambda content: torch.load(io.BytesIO(content), weights_only=True),
    "npz": lambda content: np.load(io.BytesIO(content)),
}
WRITTEN = [row for row in FORMATS if row.write]
LOCATIONS = {"LocalStore": "disk", "BucketStore": "bucket"}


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
def location(request, tmp_path, server, bucket):
    """Return a folder, and a function that reads a file of it without the library."""
    if request.param == "disk":
        return tmp_path, lambda name: (tmp_path / name).read_bytes()
    request.addfinalizer(lambda: server.delete_under(bucket))
    return bucket, lambda name: server.ask("GET", f"/{bucket[5:]}/{name}")


def read_shards(read, folder):
    shards = json.loads(read(f"{folder}/model.safetensors.index.json"))["weight_map"].values()
    return {
        k: x for n in {*shards} for k, x in safetensors.numpy.load(read(f"{folder}/{n}")).items()
    }


@pytest.mark.parametrize("location", LOCATIONS.values(), indirect=True)
@pytest.mark.parametrize("row", WRITTEN, ids=lambda row: row.name)
def test_to_a_file_of_each_format(sources, row, location):
    fa.save(arrays(sources), f"{location[0]}/x{row.suffixes[0]}")
    check(READERS[row.name](location[1](f"x{row.suffixes[0]}")), sources)


def test_to_a_file_object(sources):
    fa.save(arrays(sources), stream := io.BytesIO())
    check(safetensors.numpy.load(stream.getvalue()), sources)


@pytest.mark.parametrize("location", LOCATIONS.values(), indirect=True)
def test_to_the_shards_of_a_channel(sources, location):
    with fa.Channel(location[0], max_shard_size="40MB") as channel:
        channel.publish(arrays(sources))
    check(read_shards(location[1], "0"), sources)
    check(channel.get().weights, sources)  # verifies the checksums that were written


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
    """Use one rank, which takes the same path as each of several would."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fa.save(arrays(sources), tmp_path, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    check(safetensors.numpy.load_file(tmp_path / "model.safetensors"), sources)
