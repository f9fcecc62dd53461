import asyncio
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import float_array as fa
from float_array.sources.base import BLOCK_SIZE
from float_array.system import CORES
from tests.sources.recorded import counting, recorded
from tests.support import PATIENCE, eventually, same_bits


def test_inputs_broadcast_at_every_level_as_in_numpy(small_blocks):
    rng = np.random.default_rng(0)
    for _ in range(100):
        full = rng.integers(0, 7, rng.integers(5))
        shapes = [np.where(rng.random(len(full)) < 0.3, 1, full)[rng.integers(3) :] for _ in "abc"]
        a, b, c = (np.asarray(rng.random(shape), np.float32) for shape in shapes)
        x, y, z = (recorded(v, int(rng.integers(1, 200)))[0] for v in (a, b, c))
        inner = fa.blockwise(np.multiply, x, y)
        same_bits(fa.blockwise(lambda p, q, r: p + q - r, inner, z, x), a * b + c - a)


def test_the_dtype_is_what_the_function_gives_unless_one_is_named():
    half = np.ones(3, np.float16)
    same_bits(fa.blockwise(np.multiply, half, 2.5), half * 2.5)
    same_bits(fa.blockwise(np.greater, half, 0), half > 0)
    same_bits(fa.blockwise(np.sqrt, half, dtype="float64"), np.ones(3))


def test_a_function_may_index_its_blocks_even_if_the_array_is_0d():
    def relu(x):
        y = x * 1
        y[y < 0] = 0
        return y

    same_bits(fa.blockwise(relu, fa.FloatScalar(-2)), np.float32(0))


def test_given_a_dtype_it_calls_nothing_until_it_is_read():
    calls = []
    x = fa.blockwise(lambda v: calls.append(1) or v, counting(5), dtype="float32")
    assert x[1:].reshape(2, 2).T.done() and "lazy" in repr(x) and not calls


def test_a_shared_input_is_computed_once_for_each_block():
    values = np.ones(2 * BLOCK_SIZE + 5, np.float32)
    x, reads = recorded(values)
    for _ in range(20):  # a million paths lead to the leaf
        x = fa.blockwise(np.add, x, fa.blockwise(np.positive, x))
    same_bits(x, values * 2**20)
    assert (reads() == 1).all()


@pytest.mark.parametrize("chunk", [10_000, 1 << 30])
def test_blocks_fit_the_cache_and_use_all_cores_whatever_the_chunk(chunk):
    values = np.ones(8 * BLOCK_SIZE, np.float32)
    sizes, threads, company = [], set(), threading.Event()

    def note(block):
        sizes.append(block.size)
        threads.add(threading.get_ident())
        if len(threads) >= min(2, CORES):
            company.set()
        assert company.wait(PATIENCE)
        return block

    x = fa.blockwise(note, recorded(values, chunk)[0], dtype="float32")
    same_bits(x, values)
    assert max(sizes) <= BLOCK_SIZE and len(sizes) <= 16


@pytest.mark.slow
def test_a_chain_of_thousands_of_steps_works():
    x = fa.chunked(counting(10))
    for _ in range(5000):
        x = fa.blockwise(np.add, x, 1, dtype="float32")
    same_bits(x, counting(10) + 5000)
    for _ in range(1500):  # a view between the steps stops them from fusing
        x = fa.blockwise(np.add, x[::-1], 1, dtype="float32")
    same_bits(x, counting(10) + 6500)


def fresh(size):
    return fa.from_chunks(lambda r: np.ones(r[0].stop - r[0].start, np.float32), size)


def peak_mib_of(x):
    tracemalloc.start()
    try:
        x.data()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_sum_holds_few_of_its_terms_at_once(order):
    x = fresh(BLOCK_SIZE)
    for _ in range(100):
        x = fa.blockwise(np.add, *(x, fa.blockwise(np.negative, fresh(BLOCK_SIZE)))[::order])
    assert peak_mib_of(x) < 12


def test_a_function_of_many_inputs_works_in_smaller_blocks():
    x = fa.blockwise(lambda *terms: sum(terms), *[fresh(4 * BLOCK_SIZE) for _ in range(60)])
    assert peak_mib_of(x) < 100  # the inputs are 240 MiB


def test_its_inputs_are_freed_with_it_and_not_by_the_collector():
    values = counting(8)
    alive = weakref.ref(values)
    gc.disable()
    try:
        fa.blockwise(np.negative, fa.chunked(values)).data()
        del values
        assert alive() is None
    finally:
        gc.enable()


def test_it_takes_a_snapshot_of_its_inputs():
    live = counting(4)
    results = [fa.blockwise(np.negative, x) for x in (live, fa.chunked(live, frozen=False))]
    live[:] = 9
    for x in results:
        same_bits(x, -counting(4))


def test_it_is_pending_while_an_input_is():
    pending, writer = fa.promise(fa.Spec((2 * BLOCK_SIZE,)))
    x = fa.blockwise(np.add, pending[::-1], 1)
    assert not x.done() and not x[:0].done() and "pending" in repr(x)
    with pytest.raises(TimeoutError):
        x.data(timeout=0)

    async def main():
        writer.buffer[...] = counting(2 * BLOCK_SIZE)
        asyncio.get_running_loop().call_soon(writer.finish)
        return await x

    same_bits(asyncio.run(main()), counting(2 * BLOCK_SIZE)[::-1] + 1)


def test_a_failed_input_reaches_every_way_of_reading(tmp_path):
    pending, writer = fa.promise(fa.Spec((4,)))
    x = fa.stack([fa.blockwise(np.negative, pending)]).T
    copy = x.materialize()
    writer.fail(KeyError("lost"))
    eventually(copy.done)
    for read in (x.data, x.persist, copy.data, lambda: list(x.chunks()), x[:0].data):
        with pytest.raises(KeyError, match="lost"):
            read()
    with pytest.raises(KeyError, match="lost"):
        fa.save({"x": x}, tmp_path)


def test_an_error_in_one_block_reaches_the_reader_each_time():
    def picky(block):
        if block.max() > 3 * BLOCK_SIZE:
            raise ArithmeticError("too large")
        return block

    x = fa.blockwise(picky, counting(4 * BLOCK_SIZE))
    for _ in range(2):
        with pytest.raises(ArithmeticError, match="too large"):
            x.data()
    same_bits(x[:5], counting(5))


def test_a_function_cannot_write_to_its_arguments():
    def vandal(block):
        block += 1
        return block

    with pytest.raises(ValueError, match="read-only"):
        fa.blockwise(vandal, fa.blockwise(np.negative, counting(3))).data()


def test_what_is_not_elementwise_is_refused():
    with pytest.raises(fa.ShapeError, match=r"sum\(\) gave shape \(\)"):
        fa.blockwise(np.sum, counting(3))
    with pytest.raises(fa.ShapeError, match="elementwise"):
        fa.blockwise(lambda x: x[:1], counting(3)).data()
    with pytest.raises(fa.ShapeError, match=r"\(3,\), \(4,\) do not broadcast"):
        fa.blockwise(np.add, counting(3), counting(4))
    with pytest.raises(fa.ShapeError, match="at least one array"):
        fa.blockwise(np.add, 1, 2)
