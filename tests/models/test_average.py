import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.models.test_cast import packed_file
from tests.support import run_python, same_bits, same_weights

BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16, np.complex64])
def test_it_sums_in_at_least_float32_and_rounds_once(dtype):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((70, 90)).astype(dtype) for _ in range(3)]
    a, b, c = (x.astype(np.promote_types(dtype, np.float32)) for x in inputs)
    maps = [{"w": x} for x in inputs]
    same_bits(fa.average(maps)["w"], ((a + b + c) / 3).astype(dtype))
    same_bits(fa.average(maps, [0.5, 0.3, 2])["w"], (0.5 * a + 0.3 * b + 2 * c).astype(dtype))
    same_bits(fa.average(maps[:1])["w"], inputs[0])


def test_coefficients_are_used_as_given():
    a, b = {"w": np.float32([5, 1])}, {"w": np.float32([2, 3])}
    same_bits(fa.average(iter([a, b]), np.array([1, -1]))["w"], np.float32([3, -2]))
    same_bits(fa.average([a], [2])["w"], np.float32([10, 2]))


def test_shapes_dtypes_order_metadata_integers_and_booleans_come_from_the_first_map():
    first = {"s": np.float16(1), "n": np.array(7), "m": np.array([True]), "e": np.ones((0, 2))}
    second = {"e": np.ones((0, 2)), "m": np.array([False]), "n": np.int8(9), "s": np.float32(2)}
    result = fa.average([fa.WeightMap(first, {"a": "1"}), fa.WeightMap(second, {"b": "2"})])
    same_weights(result, first | {"s": np.float16(1.5)})
    assert list(result) == list(first) and result.metadata == {"a": "1"}
    wider = fa.average([first, second], dtype="float64")
    same_weights(wider, first | {"s": np.float64(1.5)})


def test_a_wider_result_keeps_what_the_inputs_dtype_would_lose():
    maps = [{"w": np.array([1], BF16)}, {"w": np.array([2**-30], BF16)}]
    assert fa.average(maps, [1, 1], dtype="float64")["w"].item() == 1 + 2**-30
    assert fa.average(maps, [1, 2**15], dtype="float32")["w"].item() == 1 + 2**-15


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
@pytest.mark.filterwarnings("error")
def test_masks_survive_though_their_sum_would_overflow(dtype):
    mask = {"w": np.array([ml_dtypes.finfo(dtype).min, -np.inf, 0], dtype)}
    same_weights(fa.average([mask] * 3), mask)
    with pytest.raises(OverflowError, match='"w"'):
        fa.average([mask] * 3, [1, 1, 1]).data()


def test_a_sum_beyond_float64_is_reported():
    with pytest.raises(OverflowError, match=r'"w".*float64'):
        fa.average([{"w": np.array([1e308])}] * 2, [1, 1]).data()


def test_all_mismatches_come_in_one_error_before_anything_is_read():
    def unread(*shape, dtype="float32"):
        return fa.from_chunks(pytest.fail, shape, dtype)

    first = {"a": unread(2), "b": unread(3), "c": unread(4)}
    second = {"a": unread(1), "c": unread(4), "d": unread(4)}
    third = {"a": unread(2), "b": unread(3, 1), "c": unread(4, dtype="int32")}
    with pytest.raises(fa.ShapeError) as caught:
        fa.average([first, second, third])
    assert str(caught.value).split("\n  ")[1:] == [
        'number 2 lacks "b"',
        'number 2 also has "d"',
        '"a" has shape (1,) in number 2, not (2,)',
        '"b" has shape (3, 1) in number 3, not (3,)',
        '"c" is int32 in number 3, not floating-point',
    ]


def test_packed_tensors_are_refused_at_the_call(tmp_path):
    packed = fa.load(packed_file(tmp_path / "p.safetensors"))
    with pytest.raises(fa.DTypeError, match='"p" is packed'):
        fa.average([packed, packed])


def test_bad_arguments_are_refused_at_the_call():
    weights = {"w": np.ones(2)}
    for arguments, options, error, message in [
        ([[]], {}, fa.ShapeError, "no weight maps"),
        ([weights], {}, fa.DTypeError, r"average\(\[a, b\]\)"),
        ([[weights], [1, 2]], {}, fa.ShapeError, "one for each"),
        ([[weights], [np.nan]], {}, ValueError, "finite"),
        ([[weights]], {"dtype": "int8"}, fa.DTypeError, "floating"),
    ]:
        with pytest.raises(error, match=message):
            fa.average(*arguments, **options)


def test_tied_weights_stay_tied_only_if_they_are_in_every_map():
    x, y, z = (np.full(2, value, np.float32) for value in (1, 3, 5))
    result = fa.average([{"a": x, "b": x, "c": x}, {"a": y, "b": y, "c": z}]).materialize().data()
    assert np.shares_memory(result["a"], result["b"])
    assert (result["a"][0], result["c"][0]) == (2, 3)


@pytest.mark.slow
def test_a_moving_average_follows_weights_that_change_in_place():
    live = {"w": np.zeros(3, BF16), "step": np.array(0)}
    ema, expected = fa.cast(live, "float32"), np.zeros(3, np.float32)
    for step in range(500):
        live["w"][:], live["step"][...] = step, step
        ema = fa.average([ema, live], [0.999, 0.001], dtype="float32").materialize()
        expected = 0.999 * expected + 0.001 * live["w"].astype(np.float32)
    same_weights(ema, {"w": expected, "step": np.array(0)})


@pytest.mark.slow
def test_a_moving_average_runs_in_constant_memory_without_the_collector():
    code = """
        import gc
        gc.disable()
        for size, steps in ((4, 4000), (1 << 19, 300)):
            live = {"w": np.ones(size, "f2")}
            start, writer = fa.promise(live["w"])  # must not turn backpressure off for good
            ema = {"w": start}
            for step in range(steps):
                ema = fa.average([ema, live], [0.999, 0.001], dtype="float32").materialize()
                if step == 5:
                    writer.finish()
                if step == steps // 4:
                    objects = sys.getallocatedblocks()
            ema.wait()
            assert sys.getallocatedblocks() - objects < 1500
        print(peak_mib())
    """
    assert float(run_python(code).stdout) < 100  # the snapshots alone come to 300 MiB
