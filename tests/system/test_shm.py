"""The contract of `system.shm`, which each platform meets in its own way."""

import ctypes
import mmap
import os
import pickle
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import float_array as fa
from float_array.sources.foreign import zero_copy
from float_array.storage.local_file import LocalFile
from float_array.storage.mmap import Descriptor, ProcFd, is_write_protected
from float_array.storage.shm.segment import Segment
from float_array.system import open_file, shm
from float_array.workers.process.ticket import Ticket
from tests.platforms import LINUX, WINDOWS, posix_only
from tests.support import PATIENCE, file_tensor, run_python, same_bits

VALUES = np.arange(1 << 20, dtype=np.float32)

macos_only = pytest.mark.skipif(LINUX or WINDOWS, reason="needs the macOS code")


def new_segment():
    segment = Segment.create()
    segment.allocate(100)
    return segment


@pytest.mark.skipif(LINUX, reason="Linux has such channels")
def test_a_channel_in_memory_is_an_error_that_names_the_alternative():
    with pytest.raises(OSError, match=r'needs Linux.*Channel\("runs/a"\)'):
        fa.Channel()


def test_only_windows_protects_a_loaded_file_from_writes(tmp_path):
    values = file_tensor(tmp_path / "x", VALUES).data()
    assert is_write_protected(values) == WINDOWS
    assert not is_write_protected(zero_copy.without_write_protection(values))


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("count", [16, 1 << 18])
def test_a_write_through_a_dlpack_export_neither_crashes_nor_changes_a_file(tmp_path, copy, count):
    x = file_tensor(tmp_path / "x", VALUES)[70_001:][:count]
    before, exported = (tmp_path / "x").read_bytes(), np.from_dlpack(x, copy=copy)
    same_bits(exported, x)
    ctypes.memset(exported.ctypes.data, 0, exported.nbytes)
    assert not exported.any() and (tmp_path / "x").read_bytes() == before


def test_copy_on_write_mappings_cover_only_their_tensors_and_small_gaps(tmp_path, monkeypatch):
    def record(fd, size, offset):
        sizes.append(size)
        return shm.map_copy_on_write(fd, size, offset)

    values, sizes, unit = file_tensor(tmp_path / "x", VALUES).data(), [], mmap.ALLOCATIONGRANULARITY
    monkeypatch.setattr("float_array.storage.mmap.map_copy_on_write", record)
    monkeypatch.setattr(zero_copy, "MAX_MAPPED_GAP", unit)
    tensors = [values[-100:], values[300_000:300_100], values[300_200:300_300]]
    copies = zero_copy.remap_copy_on_write(tensors)
    assert len(sizes) == 2 and max(sizes) <= unit + 1200
    for number, tensor in enumerate(tensors):
        same_bits(copies[number], tensor)
        copies[number][:] = -1
    same_bits(values, VALUES)


def test_a_copy_on_write_range_may_start_past_4_gib():
    segment = Segment.create()
    segment.allocate(5 << 30)
    fa.system.write_at(segment.fd, b"abc", start := (1 << 32) + 70_001)
    assert segment.map_range(start - 1, start + 4).tobytes() == b"\0abc\0"


def test_a_reference_to_a_closed_descriptor_does_not_open_the_next_file_with_its_number(tmp_path):
    first, other = new_segment(), Descriptor(open_file(tmp_path / "x", os.O_RDWR | os.O_CREAT))
    handle, mapping = first.export(), first.map()
    assert Descriptor.open(pickle.loads(pickle.dumps(handle))).status.st_size == len(mapping)
    os.dup2(other.fd, first.fd)
    assert not handle.is_current() and ProcFd.of(other).is_current()
    with pytest.raises(OSError, match="cannot be opened"):
        Descriptor.open(handle)


def test_a_segment_has_readers_until_the_last_locked_descriptor_or_mapping_is_dropped():
    segment, other = new_segment(), new_segment()
    readers = [Segment.open(segment.export()) for _ in range(2)]
    assert not segment.has_readers()
    for reader in readers:
        reader.lock_for_reading()
    mapping = reader.map_range(0, 1)
    del reader
    while readers:
        readers.pop()
        assert segment.has_readers() and not other.has_readers()
    del mapping
    assert not segment.has_readers()


def test_exactly_one_of_many_takes_a_ticket():
    def take(ticket):
        start.wait(PATIENCE)
        taken.append(ticket.take())

    for _ in range(5):
        ticket, start, taken = Ticket.create(), threading.Barrier(3), []
        tickets = [ticket, *(Ticket.open(ProcFd.of(ticket)) for _ in range(2))]
        for call in [fa.submit(take, each) for each in tickets]:
            call.result(PATIENCE)
        assert sorted(taken) == [False, False, True]


@posix_only("forks")
@pytest.mark.slow
def test_a_forked_child_holds_the_lock_of_an_inherited_mapping_until_it_exits():
    run_python("""
        import os
        from float_array.storage.shm.segment import Segment
        segment = Segment.create()
        segment.allocate(100)
        mapping, (reading, writing) = Segment.attach(segment.export()), os.pipe()
        if os.fork() == 0:
            os.close(writing)
            os._exit(len(os.read(reading, 1)))
        del mapping
        assert segment.has_readers()
        os.close(writing)
        assert os.wait()[1] == 0 and not segment.has_readers()
    """)


@macos_only
def test_a_descriptor_that_was_never_exported_is_not_served(tmp_path):
    segment, private = new_segment(), Descriptor(open_file(tmp_path / "x", os.O_RDWR | os.O_CREAT))
    path = segment.export().path.replace(f" {segment.fd} ", f" {private.fd} ")
    with pytest.raises(FileNotFoundError):
        shm.open_path(path, os.O_RDONLY)


@macos_only
@pytest.mark.slow
def test_a_process_removes_its_socket_at_exit_and_those_of_killed_processes():
    code = """
        import os
        from float_array.system import shm
        print(shm.descriptor_path(1).split(" at ")[1], flush=True)
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), 9)
    """
    killed = Path(run_python(code, "kill", check=False).stdout.strip())
    exited = Path(run_python(code, "exit").stdout.strip())
    assert killed.suffix == exited.suffix == ".socket"
    assert not (killed.exists() or exited.exists())


@macos_only
@pytest.mark.slow
def test_locks_are_seen_after_the_system_has_deleted_the_lock_file(tmp_path):
    code = """
        import os
        from float_array.storage.shm.segment import Segment
        from float_array.system.shm import macos
        macos._private_folder = lambda: sys.argv[1]
        segment, (reading, writing), (done, ready) = Segment.create(), os.pipe(), os.pipe()
        fd = os.dup(segment.fd)
        assert not segment.has_readers()
        for moment in ("before", "after"):
            if os.fork() == 0:
                moment == "before" and os.unlink(sys.argv[1] + "/readers")
                lock = macos.lock_shared(fd)
                moment == "after" and os.unlink(sys.argv[1] + "/readers")
                os.write(ready, b".")
                os.close(writing)
                os._exit(len(os.read(reading, 1)))
            os.read(done, 1)
            assert segment.has_readers()
            os.write(writing, b".")
            os.wait()
            assert not segment.has_readers()
    """
    run_python(code, tmp_path)


@macos_only
@pytest.mark.slow
def test_without_a_socket_workers_get_the_values():
    code = """
        import concurrent.futures as cf
        from float_array.system.shm import macos
        macos._private_folder = lambda: open("/none/folder")
        pool = fa.BufferPool(fa.Spec(1 << 18), 1)
        with cf.ProcessPoolExecutor(1) as workers:
            for number in range(3):
                x, writer = pool.promise(30)
                with writer as out:
                    out[...] = number
                assert (fa.submit(np.negative, x, executor=workers).result() == -number).all()
                del x
    """
    run_python(code)


@macos_only
def test_sockets_are_in_the_users_own_temporary_folder_and_private(tmp_path, monkeypatch):
    from float_array.system.shm import macos

    monkeypatch.setattr(os, "confstr", {65537: f"{tmp_path}/"}.get)
    monkeypatch.setattr(macos, "_TEMP_FOLDER", macos._user_temp_folder())
    folder = Path(macos._private_folder())
    assert folder.parent == tmp_path
    folder.chmod(0o755)
    with pytest.raises(PermissionError, match="only you can access"):
        macos.listen_locally()


@macos_only
def test_a_file_on_a_device_with_a_negative_number_is_identified(monkeypatch):
    monkeypatch.setattr("float_array.system.shm.macos._identity", lambda _: (-5, 1 << 63))
    assert shm.identify_path(shm.descriptor_path(0)) == (-5, 1 << 63)


def test_a_late_change_of_a_temporary_files_time_is_not_taken_for_a_rewrite(monkeypatch):
    temporary = LocalFile.temporary(None)
    fa.system.write_at(temporary.descriptor.fd, b"abc", 0)
    file = temporary.completed(False)
    monkeypatch.setattr(os, "fstat", lambda _: SimpleNamespace(st_mtime_ns=1, st_size=3))
    assert file.read(0, 3) == b"abc"
