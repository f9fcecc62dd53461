import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pickle import dumps, loads

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.workers.lazy_pickle import LazyPickle
from tests.models.libraries import skip_without_torch
from tests.platforms import posix_only
from tests.sources.recorded import recorded
from tests.support import PATIENCE, file_tensor, run_python, same_bits, same_weights

OPTIONS = {
    "linear": {"coefficients": [0.25, 0.75]},
    "slerp": {"t": 0.3},
    "task_arithmetic": {"coefficients": [0.7, -0.4], "scale": 0.9},
    "ties": {"coefficients": [0.7, 0.4], "density": 0.3, "scale": 0.9},
    "dare": {"coefficients": [0.7, -0.4], "density": [0.3, 1], "scale": 0.9, "seed": 5},
    "dare_ties": {"coefficients": [0.7, 0.4], "density": [0.6, 0.3], "scale": 0.9, "seed": 5},
}
LARGE = (700, 900)  # of three blocks


def family(shape, dtype=np.float32, seed=0):
    """Two fine-tunes and their base."""
    rng = np.random.default_rng(seed)
    base = rng.standard_normal(shape)
    return [np.asarray(base + rng.standard_normal(shape) * s).astype(dtype) for s in (0.2, 0.3, 0)]


def merged(method, a, b, base, **options):
    base = {} if method in ("linear", "slerp") else {"base": {"w": base}}
    return fa.merge([{"w": a}, {"w": b}], method, **base, **OPTIONS[method] | options)["w"]


def reference(method, a, b, base, coefficients=(1, 1), density=1, t=0, scale=1, seed=0):
    """The manual's table, in whole arrays."""
    kind = np.float64 if a.dtype == np.float64 else np.float32
    a, b, base = (np.atleast_1d(x).astype(kind) for x in (a, b, base))
    if method == "slerp":
        x, y = a.ravel().astype(float), b.ravel().astype(float)
        cosine = x @ y / np.linalg.norm(x) / np.linalg.norm(y)
        coefficients = np.array([1 - t, t])
        if abs(cosine) <= 0.9995:
            coefficients = np.sin(coefficients * np.arccos(cosine)) / np.sin(np.arccos(cosine))
    weights = np.array(coefficients, kind).reshape(2, *[1] * a.ndim)
    if method in ("linear", "slerp"):
        return (weights * [a, b]).sum(0)
    deltas = np.array([a - base, b - base])
    for i, (delta, share) in enumerate(zip(deltas, np.broadcast_to(density, 2), strict=True)):
        if method == "ties":
            delta[abs(delta) < np.sort(abs(delta), None)[-max(1, int(share * delta.size))]] = 0
        elif method.startswith("dare"):
            rng = np.random.Generator(np.random.PCG64(int.from_bytes(f"{seed} {i} w".encode())))
            delta[...] = np.where(rng.random(delta.shape) < share, delta / kind(share), 0)
    deltas *= weights
    if not method.endswith("ties"):
        return base + scale * deltas.sum(0)
    agree = np.sign(deltas) == np.where(deltas.sum(0) >= 0, 1, -1)
    shares = (weights * agree).sum(0)
    return base + scale * ((deltas * agree).sum(0) / np.where(shares, shares, 1))


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_each_method_matches_a_simple_reference_implementation(method, dtype):
    large = [LARGE] if dtype is np.float32 else []
    for seed, shape in enumerate([(), (1,), (7,), (5, 6, 7), (40, 100), *large]):
        inputs = family(shape, dtype, seed)
        expected = reference(method, *inputs, **OPTIONS[method]).reshape(shape)
        if dtype is np.float64 and method == "slerp":  # whose sums have another order
            np.testing.assert_allclose(merged(method, *inputs).data(), expected, 0, 1e-14)
        else:
            same_bits(merged(method, *inputs), expected.astype(dtype))
    assert merged(method, *family((0, 3), dtype)).data().shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["linear", "slerp", "task_arithmetic", "ties"])
def test_in_float32_it_is_what_mergekit_writes(method, tmp_path):
    pytest.importorskip("mergekit")
    skip_without_torch()
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from benchmarks.bench_merges import mergekit

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99))
    paths = [str(tmp_path / name) for name in ("a", "b", "base")]
    for path in paths:
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 20
        model.save_pretrained(path)
    *models, base = map(fa.load, paths)
    base = None if method in ("linear", "slerp") else base
    mergekit(method, paths, str(tmp_path / "theirs"), **OPTIONS[method])
    ours = fa.merge(models, method, base=base, **OPTIONS[method])
    assert fa.compare(ours, fa.load(tmp_path / "theirs"), atol=3e-7)
    assert not fa.compare(ours, models[0], atol=1e-2)


@pytest.mark.parametrize("method", ["slerp", "ties", "dare_ties"])
def test_the_bits_are_the_same_however_it_is_stored_chunked_or_read(method, tmp_path):
    inputs = family(LARGE, np.float64 if method == "slerp" else np.float32)
    expected = merged(method, *inputs).data()
    for size in (50_001, 1 << 22):
        same_bits(merged(method, *[recorded(x, size)[0] for x in inputs]), expected)
    fa.save({str(i): x.T.copy() for i, x in enumerate(inputs)}, tmp_path / "turned")
    same_bits(merged(method, *[x.T for x in fa.load(tmp_path / "turned").values()]), expected)
    for view in (lambda x: x[3:, 890:], lambda x: x.T[::7], lambda x: x[-1, -1, ...]):
        same_bits(view(merged(method, *inputs)), view(expected))


@pytest.mark.parametrize(("method", "passes"), [("slerp", 2), ("ties", 3), ("dare", 1)])
def test_nothing_is_read_until_it_is_asked_for_and_a_statistic_is_computed_once(method, passes):
    a, b, base = family(LARGE)
    a, reads = recorded(a)
    result = merged(method, a, b, base)
    assert not reads().any()
    with ThreadPoolExecutor(7) as pool:
        list(pool.map(lambda at: result[at : at + 100].data(), range(0, 700, 100)))
    assert (reads() == passes).all()


def test_a_long_chain_of_merges_stays_lazy():
    a, b, base = family((50,))
    lazy, reads = recorded(a)
    for _ in range(12):
        lazy, a = merged("ties", lazy, b, base), merged("ties", a, b, base).data()
    assert not reads().any()
    same_bits(lazy, a)


def test_it_takes_a_snapshot_and_never_blocks():
    a, b, base = family((50,))
    expected = merged("ties", a, b, base).data()
    promised, writer = fa.promise(a)
    result = merged("ties", promised, b, base)
    b[:], base[:], writer.buffer[...] = 0, 0, a
    writer.finish()
    same_bits(result, expected)


def test_ties_keeps_all_that_equal_the_threshold_and_elects_plus_for_zero():
    def ties(*deltas, **options):
        maps = [{"w": np.float32(delta)} for delta in deltas]
        return fa.merge(maps, "ties", base={"w": np.zeros(4, "f")}, **options)["w"].data().tolist()

    assert ties([2, -2, 1, 3], density=0.5) == [2, -2, 0, 3]
    assert ties([2, -2, 1, 3], density=1e-9) == [0, 0, 0, 3]
    assert ties([1, -1, 0, 4], [-1, -3, 0, 0], density=1) == [1, -2, 0, 4]
    assert ties([1, 1, 1, 1], [5, 5, -5, 5], density=1, coefficients=[1, 0]) == [1, 1, 1, 1]
    close = (np.float32(1).view("i") + np.int32([0, 1, 2, 1 << 16])).view("f")
    assert ties(close, density=0.5) == [0, 0, *close[2:]]


def test_dare_uses_another_mask_for_each_seed_model_and_name():
    one = {name: np.ones(20_000, "f") for name in "vw"}
    zero = {name: np.zeros(20_000, "f") for name in "vw"}
    masks = [
        x.data() > 0
        for maps, seed in (([one, zero], 0), ([one, zero], -1), ([zero, one], 0))
        for x in fa.merge(maps, "dare", base=zero, density=0.25, seed=seed).values()
    ]
    np.testing.assert_allclose(np.mean(masks, 1), 0.25, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(6), atol=0.03)


def test_slerp_is_linear_where_there_is_no_angle():
    x = np.float32([1, 2])
    for other in (2 * x, -x, 0 * x, np.float32([np.inf, 1]), np.float32([np.nan, 1])):
        same_bits(merged("slerp", x, other, None, t=0.25), 0.75 * x + 0.25 * other)
    for size in (1e-200, 1e200, 1j):
        a, b = np.eye(2) * size
        np.testing.assert_allclose(merged("slerp", a, b, None, t=0.5).data(), [size * 0.5**0.5] * 2)


@pytest.mark.parametrize("method", ["task_arithmetic", "ties", "dare", "dare_ties"])
def test_a_mask_stays_and_neither_a_nan_nor_an_overflow_is_hidden(method):
    base = np.float32([-np.inf, -3e38, 1, 1])
    tuned = np.float32([-np.inf, -3e38, np.nan, 1])
    np.testing.assert_array_equal(merged(method, tuned, base, base).data(), tuned)
    with pytest.raises(OverflowError, match='"w" has a delta'):
        merged(method, -base, base, base).data()
    with pytest.raises(OverflowError, match="overflows float16"):
        merged(method, base, base, base, dtype="float16").data()


def test_options_may_depend_on_the_name_and_weights_stay_tied_unless_those_differ():
    maps = [fa.WeightMap({"ids": np.arange(2)}) for _ in range(3)]
    for weights, x in zip(maps, family((9,)), strict=True):
        weights.update(dict.fromkeys(["w", "tied", "apart"], fa.asarray(x)))
    a, b, base = maps
    result = fa.merge(
        [a, b],
        "ties",
        base=base,
        density=lambda name: 1 if name == "apart" else 0.3,
        coefficients=lambda name: {"ids": None}.get(name, [0.7, 0.4]),
        scale=0.9,
    )
    assert list(result) == list(a) and result["w"] is result["tied"]
    same_bits(result["ids"], np.arange(2))
    same_bits(result["w"], merged("ties", *family((9,))))
    same_bits(result["apart"], merged("ties", *family((9,)), density=1))
    same_bits(fa.merge([a, b], "slerp", t=lambda name: 1)["w"], b["w"])


ONE = {"w": np.ones(2)}


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("tie", {}, 'no method.*"dare_ties"'),
        ("ties", {}, "needs a base and a density"),
        ("linear", {"base": ONE, "scale": 2}, 'no use for "scale", "base"'),
        ("task_arithmetic", {"base": ONE, "density": 0.5}, 'no use for "density"'),
        ("slerp", {"maps": [ONE]}, "two, not 1"),
        ("slerp", {"t": np.nan}, "finite"),
        ("dare", {"base": ONE, "density": 0}, "over 0"),
        ("dare", {"base": ONE, "density": [1, 1, 1]}, "3 densities"),
        ("dare", {"base": ONE, "density": lambda _: 20}, 'not 20.\nRaised for "w"'),
        ("ties", {"base": ONE, "density": 1, "coefficients": [1, -1]}, "negative"),
        ("task_arithmetic", {"base": {"v": np.ones(2)}}, 'the base lacks "w"'),
        (
            "ties",
            {"maps": [{"w": np.ones(2, "F")}] * 2, "base": {"w": np.ones(2, "F")}, "density": 1},
            "sign",
        ),
        ("linear", {"maps": ONE}, r"write merge\(\[a, b\]\)"),
        (
            "linear",
            {"maps": [{"wte.weight": np.ones((n, 2))} for n in (50257, 50260)]},
            "vocabulary of 50260 tokens, not 50257",
        ),
    ],
)
def test_invalid_options_are_refused_at_the_call(method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fa.merge(**{"maps": [ONE, ONE], "method": method} | options)


def test_a_statistic_that_failed_is_computed_again():
    a, b, base = family((9,))
    errors = [OSError("the disk hiccuped")]

    def produce(region):
        if errors:
            raise errors.pop()
        return a[region]

    result = merged("ties", fa.from_chunks(produce, a.shape), b, base)
    with pytest.raises(OSError, match="hiccuped"):
        result.data()
    same_bits(result, merged("ties", a, b, base))


@posix_only("fork")
def test_neither_a_fork_nor_a_signal_handler_is_stuck_behind_a_pass():
    a, b, base = family((9,))
    expected, parent = merged("slerp", a, b, base).data(), os.getpid()
    inside, release, handled = threading.Event(), threading.Event(), []

    def produce(region):
        if os.getpid() == parent and not inside.is_set():
            inside.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert release.wait(PATIENCE)
        return a[region]

    def handle(*_):
        child = multiprocessing.get_context("fork").Process(
            target=same_bits, args=(result, expected)
        )
        child.start()
        child.join(PATIENCE)
        release.set()
        handled.extend([child.exitcode, result.data()])

    result = merged("slerp", fa.from_chunks(produce, a.shape), b, base)
    before = signal.signal(signal.SIGUSR1, handle)
    try:
        same_bits(result, expected)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert handled[0] == 0
    same_bits(handled[1], expected)


READS = []


def counted_ones(region):
    READS.append(region)
    return np.ones(9, "f")[region]


def test_unpickled_copies_in_one_process_share_their_statistic():
    sent = dumps(LazyPickle(merged("slerp", fa.from_chunks(counted_ones, (9,)), *family((9,))[1:])))
    for i in range(3):
        loads(sent).open()[i : i + 1].data()
    assert READS.count((slice(0, 9),)) == 1


@pytest.mark.slow
def test_it_is_sent_to_a_process_pool_lazily(tmp_path):
    inputs = [file_tensor(tmp_path / str(i), x) for i, x in enumerate(family(LARGE))]
    results = fa.WeightMap({method: merged(method, *inputs) for method in OPTIONS})
    assert len(dumps(LazyPickle(dict(results)))) < 20_000
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        fa.save(results, tmp_path / "out", max_shard_size=1, executor=pool)
    same_weights(fa.load(tmp_path / "out"), results)


@pytest.mark.slow
def test_one_huge_tensor_is_merged_in_little_memory():
    code = """
        rows = np.random.default_rng(0).standard_normal((3, 8000), np.float32)
        wide = [np.broadcast_to(row, (4000, 8000)) for row in rows]
        a, b, base = ({"w": fa.chunked(x, frozen=True)} for x in wide)
        fa.digest(fa.merge([a, b], "slerp"))
        for method in "ties", "dare":
            fa.digest(fa.merge([a], method, base=base, density=0.5))
        print(peak_mib())
    """
    assert float(run_python(code).stdout) < 120  # one tensor is 122 MiB
