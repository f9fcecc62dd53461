import os

import numpy as np
import pytest

import float_array as fa
from float_array.sources.base import BLOCK_SIZE
from tests.platforms import linux_only
from tests.sources.recorded import counting, recorded
from tests.support import eventually, file_tensor, run_python, same_bits

DISK = fa.StorageLevel.MEMORY_AND_DISK


def test_describe_shows_shape_chunks_grid_and_storage():
    x, reads = recorded(counting(2, 3, 3, 4), 10)
    for part in ("(2, 3, 3, 4)", "(1, 1, 2, 4)", "(2, 3, 2, 1), 12", "MEMORY (lazy)"):
        assert part in x.describe()
    assert not reads().any()
    assert "MEMORY_AND_DISK" in x.persist(DISK).describe()


def test_chunks_come_in_order_read_only_and_ragged_at_the_edge():
    chunks = [values for _, values in fa.chunked(counting(5, 2), 4).chunks()]
    assert [chunk.shape for chunk in chunks] == [(2, 2), (2, 2), (1, 2)]
    assert not any(chunk.flags.writeable for chunk in chunks)
    same_bits(np.concatenate(chunks), counting(5, 2))


@pytest.mark.parametrize("storage", [None, *fa.StorageLevel])
def test_persist_computes_once_where_data_computes_each_time(storage):
    x, reads = recorded(counting(30, 7), 20)
    persisted = x.persist(storage)
    for _ in range(2):
        same_bits(persisted.T, counting(30, 7).T)
    assert (reads() == 1).all()
    assert (persisted.storage_level, persisted.layout) == (
        storage or fa.StorageLevel.MEMORY,
        x.layout,
    )
    x.data(), x.data()
    assert (reads() == 3).all()


def test_a_file_tensor_is_read_whole_only_once(tmp_path):
    x = file_tensor(tmp_path / "x.safetensors", counting(9), mmap=False)
    assert np.shares_memory(x.data(), x[2:].data())


def test_a_file_that_is_truncated_in_place_is_an_error_that_names_the_tensor(tmp_path):
    path = tmp_path / "x.safetensors"
    x = file_tensor(path, counting(8, 5000), mmap=False)
    os.truncate(path, 90_000)
    for view in (x, x[:, :3], x[:, 3:]):
        with pytest.raises(fa.FormatError, match=r'truncated.*"x"'):
            view.data()


def test_a_third_party_array_is_asked_for_its_values_once_by_a_save(tmp_path):
    calls = []

    class Costly(fa.BaseFloatArray):
        shape, dtype = (4 * BLOCK_SIZE,), np.dtype(np.float32)

        def data(self):
            calls.append(1)
            return counting(4 * BLOCK_SIZE)

    class Frozen(Costly):
        frozen = True

    fa.save({"a": Costly(), "b": Frozen()}, tmp_path)
    assert len(calls) == 2


def open_files(folder):
    links = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    return [link for link in links if link.startswith(str(folder))]


@linux_only("/proc")
def test_data_on_disk_has_no_name_and_is_deleted_with_its_last_reader(tmp_path):
    x = fa.chunked(counting(1000)).persist(directory=tmp_path)
    assert x.storage_level is DISK
    assert len(open_files(tmp_path)) == 1 and not os.listdir(tmp_path)
    view = x[10:].data()
    del x
    same_bits(view, counting(1000)[10:])
    del view
    eventually(lambda: not open_files(tmp_path))


def test_a_kill_while_persisting_leaves_no_file(tmp_path):
    code = """
        import os
        def produce(region):
            if region[0].start > 50:
                os.kill(os.getpid(), 9)
            return np.ones(10, "f4")
        fa.from_chunks(produce, 100, max_chunk_size=10).persist(directory=sys.argv[1])
    """
    assert run_python(code, tmp_path, check=False).returncode in (9, -9)
    assert not os.listdir(tmp_path)


@linux_only("/proc and RLIMIT_FSIZE")
def test_running_out_of_disk_space_is_an_exception_that_names_the_folder(tmp_path):
    code = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        before = len(os.listdir("/proc/self/fd"))
        try:
            fa.chunked(np.ones(1 << 21)).persist(directory=sys.argv[1])
        except OSError as error:
            print(error, error.__notes__, len(os.listdir("/proc/self/fd")) - before)
    """
    printed = run_python(code, tmp_path).stdout
    assert "File too large" in printed and str(tmp_path) in printed and printed.endswith(" 0\n")


@pytest.mark.slow
def test_peak_memory_depends_on_the_chunk_and_not_the_array(tmp_path):
    code = """
        import os
        os.chdir(sys.argv[1])
        shape = (8200, 8192)  # just over what persist() keeps in memory: 256 MiB
        ones = fa.from_chunks(lambda r: np.ones([p.stop - p.start for p in r], "f4"), shape)
        persisted = ones.persist()
        assert persisted.storage_level is fa.StorageLevel.MEMORY_AND_DISK
        with open("zeros", "wb") as file:
            file.truncate(ones.nbytes)
        zeros = fa.chunked(np.memmap("zeros", "f4", "r", shape=shape))
        if sys.platform == "win32":  # Wine's VirtualUnlock leaves the pages of a map in memory
            zeros = fa.blockwise(np.zeros_like, ones)
        total = fa.blockwise(np.add, persisted, zeros)
        assert sum(float(values.sum()) for _, values in total.chunks()) == ones.size
        print(peak_mib())
        persisted.T.persist()
        print(peak_mib())
    """
    streamed, transposed = map(float, run_python(code, tmp_path).stdout.split())
    assert streamed < 100 and transposed < 200
