"""Stream video frames through a thread stage and a process stage, in a fixed amount of memory.

A made-up camera draws a bright square into the buffers of a pool. A thread finds the square, and a
worker process measures its brightness in the same buffer, zero-copy. The pool makes the camera wait
when the stages fall behind. On a timeout or Ctrl-C, the task group cancels the frames in flight.
"""

import argparse
import asyncio
import ctypes
import signal
import sys
from collections import deque
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np

import float_array as fa
from float_array.typing import CellFuture, NDArray

SIDE = 32  # of the square, in pixels
IN_FLIGHT = 4


@dataclass
class Progress:
    frames: int = 0


def peak_memory() -> int:
    """Return the most memory that this process has used so far, in bytes."""
    if sys.platform == "win32":
        counters, this_process = (ctypes.c_size_t * 9)(), ctypes.c_void_p(-1)
        get_counters = ctypes.windll.kernel32.K32GetProcessMemoryInfo
        get_counters(this_process, counters, ctypes.sizeof(counters))
        return counters[1]  # PeakWorkingSetSize
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def brightness_of(number: int) -> int:
    return 1 + number % 255


def read_camera(number: int, out: NDArray) -> None:
    top, left = (number * 7 % (out.shape[0] - SIDE), number * 13 % (out.shape[1] - SIDE))
    out[...] = 0
    out[top : top + SIDE, left : left + SIDE] = brightness_of(number)


def detect(frame: NDArray) -> list[tuple[int, int]]:
    """Return the points of a coarse grid that are lit. Their number is not known in advance."""
    return [(int(y) * SIDE, int(x) * SIDE) for y, x in np.argwhere(frame[::SIDE, ::SIDE, 0])]


def measure(frame: NDArray, points: list[tuple[int, int]]) -> list[int]:
    return [int(frame[y, x].max()) for y, x in points]


async def run(spec: fa.Spec, count: int, processes: Executor, progress: Progress) -> None:
    pool = fa.BufferPool(spec, IN_FLIGHT)
    results: deque[CellFuture[list[int]]] = deque()

    async def start_frame(number: int) -> None:
        frame, writer = await pool.promise_async()  # waits while all the buffers are in use
        points = fa.submit(detect, frame)
        results.append(fa.submit(measure, frame, points, executor=processes))
        with writer as out:
            read_camera(number, out)

    async def finish_frame() -> None:
        if await results.popleft() != [brightness_of(progress.frames)]:
            raise RuntimeError(f"Frame {progress.frames} was overwritten while it was in use.")
        progress.frames += 1
        if progress.frames % 1000 == 0:
            print(f"{progress.frames} frames, peak memory {peak_memory() >> 20} MiB", flush=True)

    async with fa.TaskGroup():
        for number in range(count):
            await start_frame(number)
            while results and results[0].done():
                await finish_frame()
        while results:
            await finish_frame()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--timeout", type=float, help="stop after this many seconds")
    options = parser.parse_args()
    spec = fa.Spec((options.height, options.height * 16 // 9, 3), "uint8")
    progress, outcome = Progress(), "Finished"
    # A terminal sends Ctrl-C to the workers too. They ignore it, and this process stops them.
    ignore_ctrl_c = (signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(1, initializer=signal.signal, initargs=ignore_ctrl_c) as processes:
        try:
            pipeline = run(spec, options.frames, processes, progress)
            asyncio.run(asyncio.wait_for(pipeline, options.timeout))
        except TimeoutError:
            outcome = "Timed out"
        except KeyboardInterrupt:
            outcome = "Interrupted"
    print(f"{outcome} after {progress.frames} frames.")


if __name__ == "__main__":
    main()
