import numpy as np
import pytest

from float_array.kernels.xor_delta import Changes, apply_changes, find_changes
from stress.kernels import copy_at_offset
from tests.support import same_bits


@pytest.mark.parametrize("dtype", ["u1", "bfloat16", "f4", "f8", "c16", "clongdouble"])
@pytest.mark.parametrize("fraction", [0, 0.01, 1])
def test_changes_name_each_element_that_differs_and_apply_in_both_directions(
    level, dtype, fraction
):
    rng, width = np.random.default_rng(0), np.dtype(dtype).itemsize
    for size in (0, 1, 63, 1024, 3001):
        before = rng.integers(256, size=(size, width), dtype=np.uint8)
        indices = np.flatnonzero(rng.random(size) < fraction)
        after = before.copy()
        after[indices, rng.integers(width, size=len(indices))] ^= 0x80
        old, new = (copy_at_offset(x.reshape(-1), 3).view(dtype) for x in (before, after))
        changes = find_changes(old, new)
        same_bits(changes.indices, indices.astype(np.uint32))
        same_bits(changes.flips, (before ^ after)[indices])
        for expected in (after, before):
            apply_changes(old, changes)
            assert old.tobytes() == expected.tobytes()


def test_elements_are_compared_by_bits_and_not_by_value(level):
    old, new = np.float32([0, np.nan, np.nan]), np.float32([-0.0, np.nan, -np.nan])
    assert find_changes(old, new).indices.tolist() == [0, 2]


def test_indices_are_in_c_order_whatever_the_strides(level):
    old, new = np.zeros((3, 2), "f4"), np.zeros((2, 3), "f4").T
    new[1, 0] = 1
    changes = find_changes(old, new)
    assert changes.indices.tolist() == [2]
    apply_changes(old, changes)
    same_bits(old, new)
    assert find_changes(np.array(1.0), np.array(2.0)).indices.tolist() == [0]


def test_what_does_not_fit_is_refused_before_anything_is_written(level):
    values, flips = np.zeros(4, "u2"), np.ones((2, 2), "u1")
    for indices in ([0, 4], [2**32 - 1, 1], [1, 1], [1], [[0, 1]]):
        with pytest.raises(ValueError, match=r"[Cc]hanges"):
            apply_changes(values, Changes(np.uint32(indices), flips))
    good = Changes(np.uint32([0, 1]), flips)
    for block, changes in [
        (values, Changes(np.int64([0, 1]), flips)),
        (values, good._replace(flips=flips[:, :1])),
        (values[::2], good),
        (np.frombuffer(bytes(8), "u2"), good),
    ]:
        with pytest.raises(ValueError, match="Changes"):
            apply_changes(block, changes)
    assert not values.any()
    for other in (values[:3], values.view("f2")):
        with pytest.raises(ValueError, match="one shape and dtype"):
            find_changes(values, other)
