"""A user's code, which test_types.py gives to mypy and pyright. It is never run.

Each line with a `type: ignore` comment is a mistake that both checkers must report.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

import asyncio
from typing import Any, assert_type

import jax
import numpy as np
import numpy.typing as npt
import torch

import float_array as fa
from float_array import FloatArray, ops
from float_array.typing import CellFuture, NDArray, SupportsData, Writer

Floats = npt.NDArray[np.float32]
Ints = npt.NDArray[np.int64]


class Minimal:
    shape, dtype, size, ndim = (5,), np.dtype("float32"), 5, 1

    def data(self) -> Floats:
        return np.zeros(5, np.float32)


class Ramp(fa.BaseFloatArray):
    dtype = np.dtype("float32")

    def __init__(self, size: int) -> None:
        self.shape = (size,)

    def data(self, **options: object) -> Floats:
        return np.arange(self.size, dtype=np.float32)


async def an_argument_is_a_full_array(x: fa.FloatArray) -> None:
    assert_type(x[0, :2].T.reshape(-1), FloatArray)
    assert_type(await x, FloatArray)
    assert_type(await asyncio.wait_for(x, 1), FloatArray)
    assert_type(x.data(timeout=1), NDArray)
    assert_type(x.shape, tuple[int, ...])
    assert_type(x.argmax(axis=0).mT, FloatArray)
    assert_type(list(x), list[FloatArray])
    assert_type(abs(-x) + 2**x, FloatArray)
    assert_type(x == 1, FloatArray)
    assert_type(x != 1, FloatArray)
    assert_type(divmod(x, 2), tuple[FloatArray, FloatArray])
    x[0] = 1  # type: ignore
    x.data(timeot=1)  # type: ignore
    memoryview(x)  # type: ignore


def the_annotations_accept_what_they_can_use(x: FloatArray, f: Floats, unknown: object) -> None:
    def full(_: FloatArray) -> None: ...
    def readable(_: SupportsData) -> None: ...

    full(Ramp(3))
    full(fa.FloatBuffer([1]))
    full(fa.asarray(Minimal()))
    full(Minimal())  # type: ignore
    full(f)  # type: ignore
    readable(x)
    readable(Ramp(3))
    readable(Minimal())
    readable(f)  # type: ignore
    fa.WeightMap({"a": Minimal()})
    if isinstance(unknown, FloatArray):
        assert_type(unknown.data(), NDArray)


def an_ndarray_defers_to_an_array(x: FloatArray, f: Floats, i: Ints, untyped: NDArray) -> None:
    assert_type(f + x, FloatArray)
    assert_type(f - x, FloatArray)
    assert_type(f * x, FloatArray)
    assert_type(f / x, FloatArray)
    assert_type(f // x, FloatArray)
    assert_type(f % x, FloatArray)
    assert_type(f**x, FloatArray)
    assert_type(f @ x, FloatArray)
    assert_type(f < x, FloatArray)
    assert_type(f <= x, FloatArray)
    assert_type(f > x, FloatArray)
    assert_type(f >= x, FloatArray)
    assert_type(i & x, FloatArray)
    assert_type(i | x, FloatArray)
    assert_type(i ^ x, FloatArray)
    assert_type(i << x, FloatArray)
    assert_type(i >> x, FloatArray)
    assert_type(divmod(f, x), tuple[FloatArray, FloatArray])
    assert_type(np.float32(2) * x, FloatArray)
    assert_type(x > untyped, FloatArray)
    assert_type(untyped + x, Any)
    assert_type(f == x, Any)


def numpy_takes_an_array_as_an_array_like(x: FloatArray, f: Floats) -> None:
    assert_type(np.asarray(x), npt.NDArray[Any])
    assert_type(np.concatenate([x, x]), npt.NDArray[Any])
    np.sum(x)
    np.linalg.norm(x)
    np.allclose(x, f)
    np.mean(x.data())


def conversions_give_the_frameworks_types(
    x: FloatArray,
    f: Floats,
    weights: fa.WeightMap,
    tensor: torch.Tensor,
    state: dict[str, torch.Tensor],
) -> None:
    assert_type(fa.to_torch(x, device="cuda"), torch.Tensor)
    assert_type(fa.to_torch(f, copy=False), torch.Tensor)
    assert_type(fa.to_torch(Minimal()), torch.Tensor)
    assert_type(fa.to_torch(weights), dict[str, torch.Tensor])
    assert_type(fa.to_torch({"a": x}), dict[str, torch.Tensor])
    assert_type(fa.to_torch(x, out=tensor), torch.Tensor)
    assert_type(fa.to_torch(weights, out=state), dict[str, torch.Tensor])
    assert_type(fa.to_torch({"a": {"b": x}, "rate": 0.1}), Any)
    assert_type(fa.to_jax(x), jax.Array)
    assert_type(fa.to_jax(weights, sharding=None), dict[str, jax.Array])
    fa.to_torch(x, device="cuda", out=tensor)  # type: ignore
    # These fail only if the checker has found the frameworks, and so does not take them for Any.
    assert_type(fa.to_torch(x), Any)  # type: ignore
    assert_type(fa.to_jax(x), Any)  # type: ignore


async def submit_is_typed_by_what_it_returns(x: FloatArray, spec: fa.Spec) -> None:
    assert_type(fa.submit(len, "ab"), CellFuture[int])
    assert_type(await fa.submit(len, "ab"), int)
    assert_type(fa.submit(print, returns=spec), fa.DeferredFloatArray)
    assert_type(await fa.submit(print, returns=x), fa.DeferredFloatArray)
    assert_type(fa.submit(print, returns={"a": spec}), fa.WeightMap)
    pair = fa.submit(print, returns=(spec, spec))
    assert_type(pair, tuple[fa.DeferredFloatArray, fa.DeferredFloatArray])
    assert_type(fa.promise(spec), tuple[fa.DeferredFloatArray, Writer])
    assert_type(fa.to_shared_memory(x), FloatArray)


def ops_give_arrays(x: FloatArray) -> None:
    assert_type(ops.add(x, 1, allow_inplace=True), FloatArray)
    assert_type(ops.matmul(x, x), FloatArray)
    assert_type(ops.sum(x, axis=0), FloatArray)
    assert_type(ops.mod(x, 2), FloatArray)
    assert_type(ops.astype(x, "bf16"), FloatArray)
    assert_type(ops.grad(x, x), FloatArray)


async def weight_maps_and_channels(channel: fa.Channel, f: Floats) -> None:
    weights = await fa.load("model").select("a.*").map(lambda name, array: array.T)
    assert_type(weights, fa.WeightMap)
    assert_type(weights["a"], FloatArray)
    assert_type(weights.data(), dict[str, NDArray])
    assert_type(weights | {"a": f}, fa.WeightMap)
    assert_type(weights.setdefault("a", f), FloatArray)
    assert_type(fa.to_shared_memory(weights), fa.WeightMap)
    weights["a"] = f
    weights.update({"a": f}, b=f)
    assert_type(await channel.publish(weights), int)
    async for number, followed in channel.follow():
        assert_type(number, int)
        assert_type(followed, fa.WeightMap)
