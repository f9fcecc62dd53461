"""The contract of `Bytes`, over all its kinds."""

import io
import pickle
import zipfile

import numpy as np
import pytest

from float_array.formats.zip import Archive
from float_array.sources.file import FileTensor
from float_array.storage.file import FileSlice, MemoryFile
from float_array.storage.local_file import LocalFile

VALUES = np.random.default_rng(0).integers(0, 9, (3, 20_000), dtype=np.uint8)
CONTENT = VALUES.tobytes()


@pytest.fixture(params=["file", "held", "window", "stored", "deflated"])
def content(request, tmp_path):
    def file(data):
        (tmp_path / "a").write_bytes(data)
        return LocalFile.open(tmp_path / "a")

    def member(method):
        with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
            archive.writestr("m", CONTENT)
        return Archive(file(stream.getvalue())).byte_range("m")

    return {
        "file": lambda: file(CONTENT),
        "held": lambda: MemoryFile(CONTENT),
        "window": lambda: FileSlice(FileSlice(file(b"abc" + CONTENT + b"d"), 1, 60_003), 2, 60_000),
        "stored": lambda: member(zipfile.ZIP_STORED),
        "deflated": lambda: member(zipfile.ZIP_DEFLATED),
    }[request.param]()


def test_any_stretch_is_read_even_after_its_name_is_gone(content, tmp_path):
    (tmp_path / "a").unlink(missing_ok=True)
    assert content.size == len(CONTENT) and not content.pickles_by_reference()
    assert content.head(5) == CONTENT[:5] and content.head(10**9) == CONTENT
    for offset, count in (0, 0), (7, 1000), (59_999, 1), (60_000, 0):
        assert content.read(offset, count) == CONTENT[offset : offset + count]


def test_a_tensor_over_it_reads_boxes_and_any_mapping_holds_the_same(content):
    tensor = FileTensor(content, 0, VALUES.shape, VALUES.dtype, "t")
    for box in (slice(0, 3), slice(5, 9)), (slice(1, 3), slice(1, 20_000)):
        assert np.array_equal(tensor.read(box), VALUES[box])
    assert tensor.peek() is None or np.array_equal(tensor.peek(), VALUES)


def test_what_lies_in_a_file_travels_without_its_content(content):
    assert content.pickles_by_reference() != isinstance(content, MemoryFile)
    sent = pickle.dumps(content)
    assert pickle.loads(sent).read(3, 50) == CONTENT[3:53]
    assert (len(sent) < 2000) == content.pickles_by_reference()
