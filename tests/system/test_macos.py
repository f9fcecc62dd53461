"""The macOS calls, as far as another POSIX system can run them."""

import errno
import os

import pytest

from tests.platforms import posix_only

pytestmark = posix_only("imports fcntl")

F_FULLFSYNC = 51


@pytest.fixture
def macos():
    from float_array.system import macos

    return macos


@pytest.fixture
def syncs(macos, monkeypatch):
    """The sync calls that were made. A test may put an error code first, for F_FULLFSYNC."""
    calls = []

    def control(fd, command):
        assert command == F_FULLFSYNC
        if calls and isinstance(calls[0], int):
            raise OSError(calls.pop(0), "refused")
        calls.append("full")

    monkeypatch.setattr(macos.fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(macos.fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("plain"))
    return calls


def test_files_and_folders_are_flushed_from_the_drives_cache(macos, syncs, tmp_path):
    macos.sync_file(0)
    macos.sync_folder(str(tmp_path))
    assert syncs == ["full", "full"]


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.ENOSYS, errno.ENODEV])
def test_a_disk_without_full_sync_gets_a_plain_one_but_a_lost_write_is_an_error(macos, syncs, code):
    syncs.append(code)
    macos.sync_file(0)
    assert syncs == ["plain"]
    syncs[:] = [errno.EIO]
    with pytest.raises(OSError, match="refused"):
        macos.sync_file(0)
    assert not syncs


def test_no_read_or_write_is_larger_than_macos_accepts(macos, monkeypatch, tmp_path):
    monkeypatch.setattr(macos.posix, "BYTES_PER_CALL", 3)
    sizes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *x: sizes.append(len(x[1])) or pwrite(*x))
    with open(tmp_path / "file", "w+b") as file:
        macos.write_at(file.fileno(), b"abcdefgh", 0)
        assert macos.read_into_at(file.fileno(), memoryview(bytearray(8)), 0) == 3
    assert (sizes, (tmp_path / "file").read_bytes()) == ([3, 3, 2], b"abcdefgh")


def test_a_local_disk_is_not_taken_for_a_network_disk(macos, tmp_path):
    assert macos.is_network_disk(-1, str(tmp_path / "missing"))
    assert not macos.is_network_disk(os.stat(tmp_path).st_dev, str(tmp_path))
