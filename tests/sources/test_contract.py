"""The contract of `Source`, checked against NumPy for every subclass in the library."""

import pickle

import numpy as np
import pytest

import float_array as fa
from float_array.arrays.base import state_of, wrap
from float_array.base.regions import full_region, region_shape
from float_array.sources.base import Source, read_region, wait_resolved
from float_array.sources.donation import Donated
from float_array.sources.foreign.dtensors import Sharded
from float_array.sources.materialize import snapshot, values_of
from float_array.sources.scan import ScanItem, read_all, scan
from float_array.workers.lazy_pickle import LazyPickle
from tests.arrays.test_conformance import KINDS as ARRAYS
from tests.platforms import optional
from tests.sources.kinds import BUILDERS, REMOTE_BUILDERS, kinds_missing_from, sources_in
from tests.support import file_tensor, same_bits, write_safetensors

torch = optional("torch")
cuda = optional("float_array.sources.foreign.cuda")

VALUES = np.arange(1, 121, dtype=np.float32).reshape(4, 6, 5)
MATRIX = np.random.default_rng(0).integers(-8, 8, (64, 256)).astype(np.float32)

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


class Counting(Source):
    """A subclass from outside the library, which defines only `read`."""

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
}


ON_GPU = {"gpu": fa.asarray, "gpu, staged on the host": lambda x: wrap(cuda._HostStagedTensor(x))}
QUICK = [*KINDS, *ON_GPU, *BUILDERS, *REMOTE_BUILDERS]


def packed(path):
    header = {"x": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]}}
    return fa.load(write_safetensors(path, header, bytes(4)))["x"]._fa_source


# The kinds that have no values to read, each with the error that it raises.
UNREADABLE = {
    "packed": (packed, fa.DTypeError),
    "sharded": (lambda _: Sharded(VALUES.shape, VALUES.dtype), fa.DTypeError),
    "donated": (lambda _: Donated(Counting(VALUES.shape, VALUES.dtype), "exp"), fa.DonatedError),
}


@pytest.fixture(scope="module")
def load_remote(_server):
    url, options = "s3://bucket/source-contract.safetensors", _server.options
    fa.save({"x": MATRIX}, url, storage_options=options)
    return lambda: fa.load(url, storage_options=options)["x"]


@pytest.fixture(scope="module")
def dask():
    with optional("tests.workers.cluster").local_cluster(1) as client:
        yield fa.DaskExecutor(client)


@pytest.fixture
def build(request, tmp_path_factory, monkeypatch):
    """Return a function that builds a new source by name, and returns it with its values."""

    def build_array(name):
        if name in KINDS:
            return KINDS[name](VALUES.copy(), tmp_path_factory.mktemp("kind") / "file"), VALUES
        if name in ON_GPU:
            gpu = optional("tests.frameworks.gpus").ModelGpu(monkeypatch)
            return ON_GPU[name](gpu.put(torch.from_numpy(VALUES))), VALUES
        if name in BUILDERS:
            return BUILDERS[name](MATRIX.copy(), tmp_path_factory.mktemp("kind"))
        if name in REMOTE_BUILDERS:
            return REMOTE_BUILDERS[name](MATRIX, request.getfixturevalue("load_remote")())
        executor = request.getfixturevalue("dask")
        return fa.submit(np.copy, VALUES, returns=VALUES, executor=executor).wait(), VALUES

    def build(name):
        array, expected = build_array(name)
        return array._fa_source, expected

    return build


@pytest.fixture(params=[*QUICK, pytest.param("dask", marks=pytest.mark.slow)])
def case(request, build):
    return build(request.param)


@pytest.mark.parametrize("with_dask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_subclass_in_the_library_has_a_fixture(build, tmp_path, with_dask):
    readable = sources_in(*[build(name)[0] for name in QUICK + ["dask"] * with_dask])
    unreadable = [make(tmp_path / name) for name, (make, _) in UNREADABLE.items()]
    missing = kinds_missing_from(readable + unreadable)
    assert not {kind for kind in missing if with_dask or ".dask." not in kind.__module__}


def check_regions(source, expected, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        region = tuple(slice(*sorted(map(int, rng.choice(n + 1, 2, False)))) for n in source.shape)
        same_bits(read_region(source, region), expected[region])
        shape = region_shape(region)
        for out in np.empty(shape, source.dtype), np.empty(shape[::-1], source.dtype).T:
            source.read_into(region, out)
            same_bits(out, expected[region])


def test_any_region_can_be_read_or_read_into_strided_memory(case):
    source, expected = case
    assert (source.shape, source.dtype) == (expected.shape, expected.dtype)
    assert source.nbytes == expected.nbytes
    for each in (source, wait_resolved(source)):
        check_regions(each, expected, 20)


def test_the_regions_of_each_of_its_inputs_agree_with_the_whole_input(case):
    """Some kinds exist only as inputs. NumPy checks their whole values through the result."""
    for each in sources_in(wait_resolved(case[0]))[1:]:
        if 0 not in each.shape:
            check_regions(each, read_all(each), 5)


def test_its_whole_values_are_read_only(case):
    source, expected = case
    for values in (wait_resolved(source).peek(), values_of(source)):
        if values is not None:
            same_bits(values, expected)
            with pytest.raises(ValueError, match="WRITEABLE"):
                values.flags.writeable = True


def test_it_resolves_once_and_keeps_its_identity(case):
    source, _ = case
    identity, resolved = source.identity(), wait_resolved(source)
    assert resolved.resolve_nowait() is resolved and source.resolve_nowait() is resolved
    assert source.hints == resolved.hints
    other = snapshot(Counting(VALUES.shape, VALUES.dtype))
    assert source.identity() == identity != other.identity()
    assert state_of(wrap(source)) in ("ready", "lazy", "on disk", "on cuda:0")


@pytest.mark.parametrize("on_host", [False, True])
def test_its_snapshot_is_frozen_and_a_copy_only_where_needed(case, on_host):
    source, expected = case
    taken = snapshot(source, on_host)
    assert taken.frozen and (taken is source) == source.frozen
    same_bits(values_of(taken), expected)


def test_it_pickles_by_value_and_by_reference(case):
    source, expected = case
    same_bits(values_of(pickle.loads(pickle.dumps(source))), expected)
    for sent, values in (source, expected), (wrap(source)[1:].T._fa_source, expected[1:].T):
        received = pickle.loads(pickle.dumps(LazyPickle(sent))).open()
        same_bits(read_region(received, full_region(values.shape)), values)


def test_saves_ops_and_workers_accept_it(case, tmp_path):
    x, expected = wrap(case[0]), case[1]
    fa.save({"x": (x.T[1:] * 2).reshape(-1)}, tmp_path / "out")
    same_bits(fa.load(tmp_path / "out")["x"], expected.T[1:].ravel() * 2)
    is_exact = (expected == expected.round()).all()  # a sum of fractions depends on its order
    total = expected.sum() if is_exact else pytest.approx(expected.sum(), rel=1e-5)
    assert x.sum().item() == total and fa.submit(np.sum, x).result() == total


@pytest.mark.parametrize(("make", "error"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_kind_without_values_raises_on_every_way_of_reading(make, error, tmp_path):
    source = make(tmp_path / "file")
    region, out = full_region(source.shape), np.empty(source.shape, source.dtype)
    for read in (
        lambda: read_region(source, region),
        lambda: source.read_into(region, out),
        lambda: values_of(source),
        lambda: pickle.dumps(source),
        lambda: scan([ScanItem("x", [source])], lambda *_: None),
    ):
        with pytest.raises(error):
            read()
