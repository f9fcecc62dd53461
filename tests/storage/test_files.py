"""The contract of `RandomAccessFile`, tested on every class that implements it."""

import io
import pickle
import zipfile
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest
from xxhash import xxh3_64_digest

from float_array.channel.http.client import Client, Session
from float_array.channel.http.files import DownloadedFile, ServedFile
from float_array.errors import FormatError
from float_array.formats.zip import Archive
from float_array.sources.file import FileTensor
from float_array.storage.checksums import Checksummed, Checksums
from float_array.storage.file import FileSlice, MemoryFile
from float_array.storage.fileobj import SeekableFile
from float_array.storage.local_file import LocalFile
from float_array.storage.local_store import LOCAL
from float_array.storage.registry import locate
from float_array.storage.writable import CopyWriter
from tests.channel.http.servers import Ranged, static
from tests.storage.kinds import kinds_of

VALUES = np.random.default_rng(0).integers(0, 9, (3, 40_000), dtype=np.uint8)
CONTENT = VALUES.tobytes()
SIZE = len(CONTENT)  # more than the request that opens a remote file fetches

KINDS = {
    "local": "LocalFile",
    "memory": "MemoryFile",
    "slice": "FileSlice",
    "zip member": "FileSlice",
    "deflated zip member": "DeflatedMember",
    "file object": "SeekableFile",
    "remote": "RemoteFile",
    "served": "ServedFile",
    "downloaded": "DownloadedFile",
}


@pytest.fixture(params=[pytest.param(x, marks=[pytest.mark.slow] * (x == "remote")) for x in KINDS])
def content(request, tmp_path):
    def local(data):
        (tmp_path / "a").write_bytes(data)
        return LocalFile.open(tmp_path / "a")

    def member(method):
        with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
            archive.writestr("m", CONTENT)
        return Archive(local(stream.getvalue())).open_member("m")

    def remote():
        url = f"{request.getfixturevalue('bucket')}/a"
        request.getfixturevalue("server").ask("PUT", f"/{url[5:]}", CONTENT)
        return locate(url).store.open(url, False)

    def served(kind):
        (tmp_path / "b").write_bytes(CONTENT)
        server = (stack := ExitStack()).enter_context(static(tmp_path, Ranged))
        request.addfinalizer(stack.close)
        checksums = Checksums([("", SIZE)], xxh3_64_digest(CONTENT))
        return kind(Session(Client(server.url, {})), "b", "id", checksums)

    file = {
        "local": lambda: local(CONTENT),
        "memory": lambda: MemoryFile(CONTENT),
        "slice": lambda: FileSlice(FileSlice(local(b"abc" + CONTENT + b"d"), 1, SIZE + 3), 2, SIZE),
        "zip member": lambda: member(zipfile.ZIP_STORED),
        "deflated zip member": lambda: member(zipfile.ZIP_DEFLATED),
        "file object": lambda: SeekableFile(io.BytesIO(CONTENT), SIZE),
        "remote": remote,
        "served": lambda: served(ServedFile),
        "downloaded": lambda: served(DownloadedFile),
    }[request.param]()
    assert type(file).__name__ == KINDS[request.param]
    return file


def test_every_kind_of_file_has_a_fixture():
    assert kinds_of("RandomAccessFile") == set(KINDS.values())


def test_any_range_is_read_even_after_the_local_file_is_deleted(content, tmp_path):
    LOCAL.remove(str(tmp_path / "a"))
    assert content.size == SIZE and content.pickles_by_reference() == content.is_remote
    assert content.head(5) == CONTENT[:5] and content.head(10**9) == CONTENT
    for offset, count in (0, 0), (7, 1000), (SIZE - 1, 1), (SIZE, 0):
        assert content.read(offset, count) == CONTENT[offset : offset + count]


def test_a_tensor_in_a_file_reads_regions_and_any_mapping_has_the_same_values(content):
    tensor = FileTensor(content, 0, VALUES.shape, VALUES.dtype, "t")
    for region in (slice(0, 3), slice(5, 9)), (slice(1, 3), slice(1, 40_000)):
        assert np.array_equal(tensor.read(region), VALUES[region])
    assert tensor.peek() is None or np.array_equal(tensor.peek(), VALUES)


def test_a_file_on_a_disk_or_a_server_is_pickled_by_reference(content):
    unpicklable = SeekableFile | ServedFile
    assert content.pickles_by_reference() != isinstance(content, MemoryFile | unpicklable)
    if isinstance(content, unpicklable):  # it is never pickled: tensors send their values instead
        return
    sent = pickle.dumps(content)
    assert pickle.loads(sent).read(3, 50) == CONTENT[3:53]
    assert (len(sent) < 2000) == content.pickles_by_reference()


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_no_bytes_are_returned_that_fail_their_checksum(content, is_corrupt):
    expected = Checksummed(
        CopyWriter(MemoryFile(CONTENT[:-1] + b"\xff" if is_corrupt else CONTENT))
    )
    expected.write(io.BytesIO(), lambda _: None)
    with pytest.raises(FormatError, match="checksum") if is_corrupt else nullcontext():
        content.use_checksums(Checksums.from_json(expected.checksums.to_json()))
        assert content.read(SIZE - 9, 9) == CONTENT[-9:]
