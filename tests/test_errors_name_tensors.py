"""An error of reading arrives as itself, with a note of the tensor that it was raised for."""

import asyncio

import numpy as np
import pytest

import float_array as fa

READERS = {
    "data": lambda w, _: w.data(),
    "materialize": lambda w, _: w.materialize().wait(),
    "await": lambda w, _: asyncio.run(asyncio.wait_for(w.materialize(), 60)),
    "save": lambda w, folder: fa.save(w, folder),
    "save_async": lambda w, folder: fa.save_async(w, folder).result(),
    "npz": lambda w, folder: fa.save(w, folder / "w.npz"),
    "compare": lambda w, _: fa.compare(w, w),
    "digest": lambda w, _: fa.digest(w),
    "to_torch": lambda w, _: fa.to_torch(w),
    "to_jax": lambda w, _: fa.to_jax(w),
}
BROKEN = {
    "worker": lambda: fa.submit(lambda: 1 / 0, returns=fa.Spec(3)),
    "lazy": lambda: fa.from_chunks(lambda _: 1 / 0, (3,)),
}


@pytest.mark.parametrize("broken", BROKEN)
@pytest.mark.parametrize("reader", READERS)
def test_the_failed_tensor_of_a_map_is_named_once(reader, broken, tmp_path):
    weights = fa.WeightMap({"good": np.ones(3), "h.7.bias": BROKEN[broken]()})
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            READERS[reader](weights, tmp_path)
        assert caught.value.__notes__ == ['Raised for "h.7.bias".']
