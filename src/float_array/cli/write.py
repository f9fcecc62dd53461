"""`float-array convert`, and the output that it shares with `merge`."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle
from pathlib import Path

from float_array._runtime.caller import warn
from float_array._runtime.extras import require
from float_array._runtime.scope import sheltered
from float_array._runtime.text import listed, printable, quoted
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.folders import index_names
from float_array.checkpoints.saving import Saving
from float_array.checkpoints.side_files import Folder, sparing_papers
from float_array.cli.output import on_terminal, refuse_to_overwrite, summary
from float_array.errors import DTypeError
from float_array.kernels.dtypes import DType, as_dtype
from float_array.kernels.rounding import floating_dtype
from float_array.models.adapter import Adapter
from float_array.models.cast import cast
from float_array.models.dequantize import dequantized
from float_array.models.lora import warn_if_resized, with_adapter
from float_array.models.parts import Make, rewrite
from float_array.models.quantization import refuse_quantized


def convert(options: Namespace) -> int:
    output = Output(options)
    adapters = _adapters(options.lora, options.lora_scale)
    folders = [adapter.folder for adapter, _ in reversed(adapters) if adapter.folder]
    tokenizer = next((x for x in folders if "tokenizer_config.json" in x.files), None)
    has_top = False

    def converted(at: str, maps: list[WeightMap]) -> WeightMap:
        nonlocal has_top
        has_top |= not at
        if (options.select or options.rename or adapters) and not has_top:
            raise ValueError(
                "--select, --rename and --lora take one part of a pipeline. "
                f"Name one, as {quoted(at)}."
            )
        weights = maps[0]
        if adapters and not at:
            weights = _adapted(weights, adapters, output.dtype)
            if tokenizer is None:
                warn_if_resized(maps[0], weights)
        elif output.dtype is not None:
            # What cannot be dequantized is no obstacle if --select leaves it out.
            with suppress(DTypeError) if options.select else nullcontext():
                weights = dequantized(weights, output.dtype)
        whole = weights
        if options.select and not at:
            weights = _selected(weights, options.select)
        if output.dtype is not None:
            refuse_quantized(whole, "cast", among=weights)  # while it has all its names
            weights = cast(weights, output.dtype)
        for pattern, replacement in () if at else options.rename:
            weights = _renamed(weights, pattern, replacement)
        return weights

    output.write([options.source], converted, tokenizer)
    return 0


def _adapters(paths: list[str], scales: list[float]) -> list[tuple[Adapter, float]]:
    if len(scales) not in (0, min(1, len(paths)), len(paths)):
        raise ValueError(
            f"There are {len(paths)} of --lora and {len(scales)} of --lora-scale. "
            "Give one scale for all the adapters, or one for each."
        )
    return list(zip(map(Adapter, paths), cycle(scales or [1.0])))


def _adapted(
    weights: WeightMap, adapters: list[tuple[Adapter, float]], dtype: DType | None
) -> WeightMap:
    if dtype is not None:  # so that the sum is rounded to that, and not first to the base's
        wide = as_dtype("float64" if dtype.itemsize > 4 else "float32")
        weights = cast(dequantized(weights, wide), wide)
    for adapter, scale in adapters:
        weights = with_adapter(weights, adapter, scale)
    return weights


def _selected(weights: WeightMap, globs: list[str]) -> WeightMap:
    for glob in globs:
        if not weights.select(glob):
            raise _matches_nothing("--select", glob, weights)
    return weights.select(*globs)


def _renamed(weights: WeightMap, pattern: str, replacement: str) -> WeightMap:
    try:
        regex = re.compile(pattern)
        if not any(map(regex.search, weights)):
            raise _matches_nothing("--rename", pattern, weights)
        return weights.rename(partial(regex.sub, replacement))
    except (re.error, IndexError) as error:
        raise ValueError(f"--rename {quoted(pattern)} {quoted(replacement)}: {error}.") from None


def _matches_nothing(option: str, pattern: str, weights: WeightMap) -> ValueError:
    return ValueError(f"{option} {quoted(pattern)} matches none of {listed(weights, 3)}.")


class Output:
    """Where a result goes, and how. It is checked before any source is opened, or downloaded."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._destination = Destination.of(options.output)
        size = options.max_shard_size
        self._shard_size = None if size is None else parse_size(size)
        self.dtype: DType | None = None
        if options.dtype is not None:
            self.dtype = floating_dtype(options.dtype, "--dtype")
        self._check_free([self._destination])

    def write(self, sources: Sequence[str], make: Make, tokenizer: Folder | None = None) -> None:
        options = self._options
        parts, side_files, strangers = rewrite(
            sources, self._destination, make, self.dtype, tokenizer
        )
        if not options.force:
            side_files = sparing_papers(side_files, self._destination.store)
        self._check_free([part.destination for part in parts], *side_files)
        with ExitStack() as stack:
            paths = [*side_files, *[part.destination.path for part in parts]]
            stack.enter_context(_no_empty_folders_left(paths))
            executor = None
            if options.scheduler is not None:
                executor = stack.enter_context(_cluster(options.scheduler))
            first, *others = [
                Saving(
                    part.weights,
                    part.destination,
                    None,
                    self._shard_size if part.shardable else None,
                    side_files,
                    executor,
                    on_terminal(),
                )
                for part in parts
            ]
            sheltered(first.run, *others)
        folder = self._destination.folder
        if gone := [
            os.path.relpath(path, folder) for path, new in side_files.items() if new is None
        ]:
            warn(f"Removed with the model that was in {printable(options.output)}: {listed(gone)}.")
        if strangers:
            warn(
                f"Still in {printable(options.output)}, but not of this model: {listed(strangers)}."
            )
        for part in parts:
            where = os.path.join(options.output, part.at) if part.at else options.output
            print(f"wrote {printable(where)}: {summary(part.weights)}")

    def _check_free(self, destinations: list[Destination], *paths: str) -> None:
        if not self._options.force:
            for destination in destinations:
                refuse_to_overwrite(
                    destination.path, *index_names(destination.path), store=destination.store
                )
            refuse_to_overwrite(*paths, store=self._destination.store)


@contextmanager
def _no_empty_folders_left(paths: Iterable[str]) -> Iterator[None]:
    """After a failure, remove the folders that the save made for those files."""
    absent = {folder for path in paths for folder in Path(path).parents if not folder.exists()}
    try:
        yield
    except BaseException:
        for folder in sorted(absent, reverse=True):
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    distributed = require("distributed", "dask", "--scheduler")
    from float_array.workers.dask import DaskExecutor

    with distributed.Client(address) as client:
        yield DaskExecutor(client)
