import io
from types import SimpleNamespace

import numpy as np
import pytest

import float_array as fa
from tests.checkpoints.samples import version
from tests.support import same_weights


def test_a_file_object_gets_the_bytes_of_a_file_and_gives_them_back(tmp_path):
    fa.save(version(1), stream := io.BytesIO())
    fa.save(version(1), tmp_path / "a.safetensors")
    assert stream.getvalue() == (tmp_path / "a.safetensors").read_bytes()
    same_weights(fa.load(stream), version(1))


def test_any_format_is_read_from_the_position_on_and_from_a_pipe():
    np.savez(stream := io.BytesIO(), **version(1))
    same_weights(fa.load(SimpleNamespace(read=io.BytesIO(stream.getvalue()).read)), version(1))
    (padded := io.BytesIO(b"pad" + stream.getvalue())).seek(3)
    same_weights(fa.load(padded), version(1))


def test_a_stream_that_takes_a_little_at_a_time_gets_it_all():
    taken = io.BytesIO()
    fa.save_async(version(1), SimpleNamespace(write=lambda part: taken.write(part[:7]))).result()
    same_weights(fa.load(taken), version(1))


def test_what_a_file_object_cannot_do_is_refused(tmp_path):
    for options in ({"max_shard_size": 128}, {"side_files_from": tmp_path}):
        with pytest.raises(fa.FormatError, match="Save to a folder"):
            fa.save(version(1), stream := io.BytesIO(), **options)
        assert not stream.getvalue()
    with pytest.raises(fa.DTypeError, match="binary mode"):
        fa.load(io.StringIO())


def test_weights_outlive_the_file_object_that_they_came_from():
    with io.BytesIO() as stream:
        fa.save(version(1), stream)
        weights = fa.load(stream)
    same_weights(weights, version(1))
