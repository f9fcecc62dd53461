"""Random expressions of views, joins and arithmetic, against NumPy."""

import io
from contextlib import nullcontext

import numpy as np
import pytest

import float_array as fa
from float_array.arrays.base import source_of
from float_array.formats.flat_writer import write_tensors
from float_array.sources import write
from float_array.sources.write import Placement, write_all
from float_array.system import write_at
from tests.sources.recorded import counting, recorded
from tests.support import file_tensor, random_view, same_bits


class Gridded:
    """An array that is stored in rectangular chunks, as Zarr and HDF5 arrays are."""

    def __init__(self, values, chunks=(4, 3, 5)):
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, chunks
        self._values = values

    def __getitem__(self, region):
        return self._values[region]


def memmap(values, path):
    values.tofile(path)
    return fa.chunked(np.memmap(path, values.dtype, "r", shape=values.shape))


LEAVES = {
    "file": lambda v, path: file_tensor(path, v, mmap=False),
    "memory": lambda v, _: fa.chunked(v),
    "fortran": lambda v, _: fa.chunked(np.asfortranarray(v)),
    "function": lambda v, _: recorded(v, 70)[0],
    "gridded": lambda v, _: fa.chunked(Gridded(v)),
    "memmap": memmap,
}


def random_step(rng, x, values):
    kind = rng.integers(8)
    if kind == 0 and values.ndim and values.size < 2000:
        axis = int(rng.integers(values.ndim))
        flip = (*[slice(None)] * axis, slice(None, None, -2))
        return fa.concatenate([x, x[flip]], axis), np.concatenate([values, values[flip]], axis)
    if kind == 1 and values.size < 2000:
        axis = int(rng.integers(-values.ndim - 1, values.ndim + 1))
        return fa.stack([x, -values], axis), np.stack([values, -values], axis)
    if kind == 2 and values.size:
        key = (*[slice(0, 1) if rng.random() < 0.5 else slice(None) for _ in values.shape], ...)
        return fa.blockwise(np.subtract, x, x[key]), np.asarray(values - values[key])
    view = random_view(rng, values.shape)
    return view(x), view(values)


def streamed(x):
    stream = io.BytesIO()
    write_tensors([("x", x, lambda: nullcontext(stream))], lambda _: None)
    return stream.getvalue()


def written(x, path):
    """Return what `write_all` writes, checking that it reports each byte range once it is final."""
    reported = []
    with open(path, "w+b", buffering=0) as file:

        def wrote(offset, count):
            reported.append((offset, np.fromfile(path, np.uint8, count, offset=offset).tobytes()))

        write_all(file.fileno(), [Placement(source_of(x), 3)], wrote)
    content = path.read_bytes()[3:]
    assert b"".join(data for _, data in sorted(reported)) == content
    return content


@pytest.mark.slow
@pytest.mark.parametrize("leaf", LEAVES)
def test_any_expression_read_block_by_block_agrees_with_numpy(leaf, tmp_path, small_blocks):
    rng = np.random.default_rng(list(LEAVES).index(leaf))
    start = counting(6, 8, 12) + 1
    for case in range(40):
        x, values = LEAVES[leaf](start, tmp_path / f"{case}.safetensors"), start
        for _ in range(rng.integers(1, 7)):
            x, values = random_step(rng, x, values)
        assert written(x, tmp_path / "out") == values.tobytes()
        assert streamed(x) == values.tobytes()
        for region, chunk in x.chunks():
            same_bits(chunk, values[region])
        same_bits(x, values)


@pytest.mark.parametrize("shape", [(700, 1100), (40_000, 20), (20, 40_000), (3, 300, 5, 270)])
def test_a_transpose_larger_than_a_block_is_saved_and_read_right(shape, tmp_path):
    values = counting(*shape)
    x = file_tensor(tmp_path / "in.safetensors", values, mmap=False)
    fa.save({"t": x.T, "flat": x.T.reshape(-1)}, tmp_path)
    same_bits(fa.load(tmp_path)["t"], values.T)
    same_bits(fa.load(tmp_path)["flat"], values.T.ravel())
    same_bits(x.T, values.T)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x.T,
        lambda x: fa.stack([x.T, x.T], axis=-1),
        lambda x: fa.concatenate([x[i : i + 8].T for i in range(0, 64, 8)], axis=1),
        lambda x: fa.chunked(Gridded(x.data().reshape(-1, 4, 2), (1 << 20, 1, 1))),
    ],
)
def test_blocks_are_not_written_a_few_bytes_at_a_time(build, tmp_path, monkeypatch):
    x, writes = build(recorded(counting(64, 1 << 16))[0]), []
    monkeypatch.setattr(write, "write_at", lambda *call: writes.append(1) or write_at(*call))
    persisted = x.persist(directory=tmp_path)
    assert 0 < len(writes) <= x.nbytes // (16 << 10)
    same_bits(persisted, x)


def test_a_qkv_matrix_is_split_and_fused_again(tmp_path):
    values = counting(256, 3 * 768)
    qkv = file_tensor(tmp_path / "in.safetensors", values)
    heads = qkv.reshape(256, 3, 12, 64)
    fa.save({name: heads[:, i].reshape(256, 768).T for i, name in enumerate("qkv")}, tmp_path / "a")
    split = fa.load(tmp_path / "a")
    same_bits(split["k"], values[:, 768:1536].T)
    fa.save({"qkv": fa.concatenate([split[name] for name in "qkv"]).T}, tmp_path / "b")
    same_bits(fa.load(tmp_path / "b")["qkv"], values)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[5, 7],
        lambda x: x[10:20, 100:900],
        lambda x: x[::-7],
        lambda x: x.T[3:90, ::50],
        lambda x: x.reshape(-1)[2000:9000],
        lambda x: x.reshape(150, 4096)[:, :100],
        lambda x: x[:0],
    ],
)
def test_a_view_reads_only_what_it_covers_and_only_when_asked(view):
    values = counting(300, 2048)
    x, reads = recorded(values)
    lazy = view(fa.blockwise(np.negative, fa.concatenate([x[:100], x[100:]])))
    assert not reads().any()
    same_bits(lazy, -view(values))
    covered = np.zeros(values.size, int)
    covered[view(values).astype(int)] = 1
    np.testing.assert_array_equal(reads().ravel(), covered)


def test_a_column_of_a_reshaped_array_is_not_read_an_element_at_a_time():
    values, calls = counting(200_000), []
    x = fa.from_chunks(lambda region: calls.append(1) or values[region], values.shape)
    same_bits(x.reshape(-1, 2)[:, 1], values[1::2])
    assert len(calls) < 10


def test_a_chain_of_thousands_of_views_needs_no_stack():
    x, values = recorded(counting(4, 6))[0], counting(4, 6)
    for _ in range(1500):
        x, values = x.T.reshape(4, 6), values.T.reshape(4, 6)
    same_bits(x[1, 2], values[1, 2])
