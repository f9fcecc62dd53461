"""One suite over every kind of source."""

import pickle

import numpy as np
import pytest
import torch

import float_array as fa
from float_array.arrays.base import state_of, wrap
from float_array.base.regions import full_region, region_shape
from float_array.sources.base import Source, read_region, wait_resolved
from float_array.sources.materialize import snapshot, values_of
from float_array.workers.lazy_pickle import LazyPickle
from tests.arrays.test_conformance import KINDS as ARRAYS
from tests.frameworks.gpus import ModelGpu
from tests.support import file_tensor, same_bits

VALUES = np.arange(1, 121, dtype=np.float32).reshape(4, 6, 5)


class Counting(Source):
    """A kind from outside the library, which defines `read` alone."""

    def read(self, region):
        return VALUES[region]


def memmapped(values, path):
    mapped = np.memmap(path, values.dtype, "w+", shape=values.shape)
    mapped[...] = values
    return fa.chunked(mapped)


def from_numpy_file(write, values, path):
    with open(path, "wb") as file:
        write(file, x=values)
    return fa.load(path)["x"]


def with_gaps(values, path):
    torch.save({"x": torch.from_numpy(values.repeat(2, -1))[..., ::2]}, path)
    return fa.load(path)["x"]


def still_pending(values, _):
    array, writer = fa.promise(values)
    view = array[::-1]
    writer.buffer[...] = values[::-1]
    writer.finish()
    return view


KINDS = ARRAYS | {
    "toy": lambda v, _: wrap(Counting(v.shape, v.dtype)),
    "memmap": memmapped,
    "tensor": lambda v, _: fa.asarray(torch.from_numpy(v)),
    "transposed file": lambda v, path: file_tensor(path, v.T.copy()).T,
    "reshaped file": lambda v, path: file_tensor(path, v.reshape(10, 12)).reshape(v.shape),
    "view of a pending one": still_pending,
    "product": lambda v, _: fa.chunked(v) @ np.eye(5, dtype=np.float32),
    "deflated": lambda v, path: from_numpy_file(np.savez_compressed, v, path),
    "byte-swapped": lambda v, path: from_numpy_file(np.savez, v.astype(">f4"), path),
    "strided": with_gaps,
    "gpu": None,
}


@pytest.fixture(params=KINDS)
def source(request, tmp_path, monkeypatch):
    make = KINDS[request.param]
    if make is None:
        return fa.asarray(ModelGpu(monkeypatch).put(torch.from_numpy(VALUES)))._fa_source
    return make(VALUES.copy(), tmp_path / "file")._fa_source


def test_any_box_can_be_read_or_read_into_memory_with_gaps(source):
    rng = np.random.default_rng(0)
    assert (source.shape, source.dtype, source.nbytes) == (VALUES.shape, VALUES.dtype, 480)
    for each in (source, wait_resolved(source)):
        for _ in range(20):
            box = tuple(slice(*sorted(map(int, rng.choice(n + 1, 2, False)))) for n in VALUES.shape)
            same_bits(read_region(each, box), VALUES[box])
            for out in np.empty(region_shape(box), "f"), np.empty(region_shape(box)[::-1], "f").T:
                each.read_into(box, out)
                same_bits(out, VALUES[box])


def test_what_it_has_at_hand_is_all_its_values_and_sealed(source):
    for values in (wait_resolved(source).peek(), values_of(source)):
        if values is not None:
            same_bits(values, VALUES)
            with pytest.raises(ValueError, match="WRITEABLE"):
                values.flags.writeable = True


def test_it_settles_once_and_keeps_its_identity(source):
    identity, settled = source.identity(), wait_resolved(source)
    assert settled.resolve_nowait() is settled and source.resolve_nowait() is settled
    assert (
        source.identity() == identity != snapshot(Counting(VALUES.shape, VALUES.dtype)).identity()
    )
    assert state_of(wrap(source)) in ("ready", "lazy", "on disk", "on cuda:0")


@pytest.mark.parametrize("on_host", [False, True])
def test_its_snapshot_is_frozen_and_a_copy_only_where_needed(source, on_host):
    taken = snapshot(source, on_host)
    assert taken.frozen and (taken is source) == source.frozen
    same_bits(values_of(taken), VALUES)


def test_it_travels_by_value_and_as_a_recipe(source):
    same_bits(values_of(pickle.loads(pickle.dumps(source))), VALUES)
    for sent, values in (source, VALUES), (wrap(source)[1:].T._fa_source, VALUES[1:].T):
        arrival = pickle.loads(pickle.dumps(LazyPickle(sent))).open()
        same_bits(read_region(arrival, full_region(values.shape)), values)


def test_every_layer_takes_it_behind_a_handle(source, tmp_path):
    x = wrap(source)
    fa.save({"x": (x.T[1:] * 2).reshape(-1)}, tmp_path / "out")
    same_bits(fa.load(tmp_path / "out")["x"], VALUES.T[1:].ravel() * 2)
    assert x.sum().item() == fa.submit(np.sum, x).result() == VALUES.sum()
