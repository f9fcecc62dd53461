import hashlib
import struct

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.models.test_cast import packed_file

WEIGHTS = {
    "é": np.arange(6, dtype=np.float32).reshape(2, 3),
    "b.10": np.array([1.5, -0.0], ml_dtypes.bfloat16),
    "b.9": np.array(7, np.int64),
    "": np.ones((0, 2), bool),
}


def by_the_definition(tensors):
    """From the (name, dtype, shape, bytes) of each tensor."""
    total = hashlib.sha256()
    for name, dtype, shape, content in sorted((n.encode(), *rest) for n, *rest in tensors):
        for text in (name, dtype.encode()):
            total.update(struct.pack("<Q", len(text)) + text)
        for number in (len(shape), *shape):
            total.update(struct.pack("<Q", number))
        total.update(hashlib.sha256(content).digest())
    return total.hexdigest()


def test_the_digest_of_known_tensors_never_changes():
    assert fa.digest(WEIGHTS) == "16c7413424045c3b19defc1e3a2916d9d9a11a9327a943d81c26a3d8e5214334"
    assert fa.digest({}) == hashlib.sha256().hexdigest()


def test_it_follows_its_definition_however_the_values_are_stored(tmp_path):
    large = np.random.default_rng(0).random((1100, 1000), np.float32)
    weights = WEIGHTS | {"large": large.T}
    expected = by_the_definition(
        (n, x.dtype.name, x.shape, x.tobytes()) for n, x in weights.items()
    )
    assert fa.digest(weights) == fa.digest(dict(reversed(weights.items()))) == expected
    fa.save(WEIGHTS | {"large": large}, tmp_path, max_shard_size=20, metadata={"any": "thing"})
    loaded = fa.load(tmp_path)
    loaded["large"] = loaded["large"].T
    assert fa.digest(loaded) == fa.digest(loaded.materialize()) == expected


def test_any_change_of_name_shape_dtype_or_bit_changes_it():
    x = np.zeros(4, np.float32)
    variants = [{"a": v} for v in (x, -x, x.reshape(2, 2), x[None], x.view(np.int32), x[:3])]
    variants += [{"b": x}, {"a": x, "b": x[:0]}, {"a": x, "b": -x}, {"a": -x, "b": x}]
    assert len(set(map(fa.digest, variants))) == len(variants)


def test_a_packed_tensor_counts_by_its_bytes(tmp_path):
    expected = by_the_definition([("p", "float4_e2m1fn", (4,), b"\x12\x34")])
    assert fa.digest(fa.load(packed_file(tmp_path / "p.safetensors"))) == expected


def test_a_dtype_whose_bits_are_not_portable_is_refused():
    with pytest.raises(fa.DTypeError, match='"x"'):
        fa.digest({"x": np.ones(2, np.longdouble)})


def test_a_digest_of_no_tensor_at_all_names_what_it_ignores():
    with pytest.warns(UserWarning, match='ignores "gains"'):
        assert fa.digest({"gains": [1.0, 2.0]}) == fa.digest({})
