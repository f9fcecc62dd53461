import numpy as np
import pytest

import float_array as fa
from float_array.base.dtypes import as_dtype
from float_array.models.quant.four_bit import decode_four_bit
from tests.support import random_view, same_bits


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_of_codes_gives_the_values_of_the_formula(seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(1, 4, rng.integers(3)).tolist(), int(rng.integers(1, 1300)))
    size, high_first = int(rng.choice([1, 7, 16, 32, 128, 600, 5000])), bool(seed % 2)
    word = as_dtype(str(rng.choice(["uint8", "int8", "int32", "bfloat16"])))
    dtype = as_dtype(["bfloat16", "float16", "float32", "float64"][seed // 2 % 4])
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -shape[-1] % (2 * word.itemsize))])
    first, second = padded[..., ::2], padded[..., 1::2]
    packed = (first << 4 | second if high_first else second << 4 | first).view(word)
    table, group = rng.standard_normal(16, np.float32), np.arange(shape[-1]) // size
    kinds = ["scales", *(kind for kind in ("zeros", "biases") if rng.random() < 0.5)]
    grids = {x: rng.standard_normal((*shape[:-1], group[-1] + 1)).astype("f2") for x in kinds}
    wide = {kind: x[..., group] for kind, x in grids.items()}
    expected = (table[codes] - wide.get("zeros", 0)) * wide["scales"] + wide.get("biases", -0.0)
    arrays = {kind: fa.FloatBuffer(x) for kind, x in grids.items()}
    options = {"table": table, "group_size": size, "high_first": high_first, **arrays}
    weight = decode_four_bit("w", fa.FloatBuffer(packed), shape, dtype, **options)
    for view in [lambda x: x, *(random_view(rng, shape) for _ in range(4))]:
        same_bits(view(weight), view(expected.astype(dtype)))
