from itertools import permutations

import numpy as np
import pytest

from float_array.kernels.copy import in_c_order, try_transpose_into
from stress.kernels import copy_at_offset
from tests.support import same_bits


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_a_transpose_of_any_sides_writes_only_its_output(level, dtype):
    rng = np.random.default_rng(0)
    for rows, columns in ((128, 128), (129, 515), (8, 2100), (2100, 9)):
        values = copy_at_offset(rng.integers(1, 256, (rows, columns), dtype), 1)[::-1].T
        around = np.zeros((columns + 2, rows + 2), dtype)
        done = try_transpose_into(around[1:-1, 1:-1], values)
        assert done == (level != "numpy")
        same_bits(around, np.pad(values * done, 1))


def test_every_order_of_axes_is_copied(level):
    values = np.arange(3 * 130 * 140, dtype="f4").reshape(3, 130, 140)
    for axes in permutations(range(3)):
        copy = in_c_order(values.transpose(axes))
        assert copy.flags.c_contiguous
        same_bits(copy, values.transpose(axes))


def test_a_copy_that_is_not_a_plain_transpose_is_left_to_numpy(compiled):
    square, read_only = np.zeros((200, 200), "f4"), np.frombuffer(bytes(160_000), "f4")
    for out in (square, square.astype("i4"), read_only.reshape(200, 200), square[None].copy()):
        assert not try_transpose_into(out, square.T)
