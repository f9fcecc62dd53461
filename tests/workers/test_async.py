"""Tests of awaiting in asyncio and trio, and of the context variables of a call."""

import asyncio
import contextvars

import anyio
import numpy as np
import pytest

import float_array as fa
from tests.platforms import linux_only, posix_only


@pytest.mark.parametrize(
    "backend", ["asyncio", pytest.param("trio", marks=posix_only("trio does not start under Wine"))]
)
def test_await_works_and_a_timeout_affects_nobody_else(backend):
    async def main():
        x, writer = fa.promise(fa.Spec(2))
        with anyio.move_on_after(0.001) as scope:
            await x
        assert scope.cancelled_caught
        total, weights = fa.submit(np.sum, x + 1), fa.WeightMap({"x": x})
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, writer.finish)
            assert await total == 2 and await weights is weights
        with pytest.raises(ZeroDivisionError):
            await fa.submit(lambda: 1 / 0)

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_prefetch_works_in_async_for(asynchronous):
    taken = []

    def calls():
        for i in range(5):
            taken.append(i)
            yield fa.submit(abs, -i)
        raise OSError("no more")

    async def later():
        for call in calls():
            yield call

    async def main():
        seen = []
        with pytest.raises(OSError, match="no more"):
            async for call in fa.prefetch(later() if asynchronous else calls(), ahead=2):
                seen.append((await call, len(taken)))
        assert seen == [(0, 3), (1, 4), (2, 5), (3, 5), (4, 5)]
        assert [x async for x in fa.prefetch("ab")] == ["a", "b"]

    asyncio.run(main())


def test_a_call_sees_its_callers_context_variables_as_they_were():
    request, (x, writer) = contextvars.ContextVar("request"), fa.promise(fa.Spec(1))
    request.set("first")
    call = fa.submit(lambda _: (request.get(), request.set("its own"))[0], x)
    request.set("second")
    writer.finish()
    assert (call.result(), request.get()) == ("first", "second")


@pytest.mark.parametrize(
    "backend", ["asyncio", pytest.param("trio", marks=posix_only("trio does not start under Wine"))]
)
@pytest.mark.parametrize(
    "in_folder", [pytest.param(False, marks=linux_only("a channel in memory")), True]
)
def test_a_follower_waits_in_any_loop(backend, in_folder, tmp_path):
    async def main():
        with fa.Channel(tmp_path if in_folder else None) as channel:
            with pytest.raises(TimeoutError):
                await anext(channel.follow(timeout=0.02))
            await channel.publish({"w": np.zeros(2)})
            async for number, weights in channel.follow():
                assert weights["w"].tolist() == [number] * 2
                if number == 3:
                    break
                channel.publish({"w": np.full(2, number + 1.0)})

    anyio.run(main, backend=backend)
