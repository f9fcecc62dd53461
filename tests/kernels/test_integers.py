import numpy as np

from float_array.kernels.integers import GroupScales, decode_integers, repack_awq
from stress.kernels import copy_at_offset
from tests.models.schemes.awq import interleaved
from tests.models.schemes.words import pack, random_codes
from tests.support import same_bits


def test_codes_of_every_width_and_grouping_are_decoded(level):
    rng = np.random.default_rng(0)
    for _ in range(100):
        bits, rows, columns = rng.integers([2, 1, 1], [9, 4, 2500]).tolist()
        size, adds = int(rng.choice([1, 7, 32, 128, 3000])), bool(rng.integers(2))
        skip, codes = int(rng.integers(size)), random_codes(bits, rows, columns)
        groups = (skip + np.arange(columns)) // size
        order = rng.permutation(groups) if rng.random() < 0.3 else None
        scales, offsets = rng.standard_normal((2, rows, groups[-1] + 1), np.float32)
        a, b = (x[:, groups if order is None else order] for x in (scales, offsets))
        wide = np.zeros((rows, columns + 2), rng.choice(["float32", "float16", "bfloat16"]))
        grid = GroupScales(scales, offsets, adds, size, skip, order)
        decode_integers(copy_at_offset(pack(codes, bits), 1), bits, grid, wide[:, 1:-1], "w")
        expected = codes * a + b if adds else (codes - b) * a
        same_bits(wide, np.pad(expected, [(0, 0), (1, 1)]).astype(wide.dtype))


def test_awq_words_are_repacked_along_the_other_axis(level):
    for width in 1, 7, 16, 37:
        codes = random_codes(4, 24, 8 * width)
        same_bits(repack_awq(interleaved(codes)), pack(codes.T, 4).T.view(np.uint32))
