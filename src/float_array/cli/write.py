"""`float-array convert` and `float-array merge`."""

import os
import re
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, takewhile
from pathlib import Path

from float_array._runtime.extras import require
from float_array._runtime.text import listed, printable, quoted
from float_array.arrays.weight_map import WeightMap
from float_array.checkpoints import hub
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.index import INDEX_SUFFIX
from float_array.checkpoints.load import load
from float_array.checkpoints.save import save
from float_array.checkpoints.side_files import find_side_files
from float_array.cli.config import gather_side_files
from float_array.cli.output import on_terminal, refuse_to_overwrite, summary
from float_array.kernels.dtypes import DType
from float_array.kernels.rounding import floating_dtype
from float_array.models.average import average
from float_array.models.cast import cast


def convert(options: Namespace) -> int:
    output = _Output(options)
    weights = load(options.source, mmap=False)
    for glob in options.select:
        if not weights.select(glob):
            raise _matches_nothing("--select", glob, weights)
    if options.select:
        weights = weights.select(*options.select)
    for pattern, replacement in options.rename:
        weights = _renamed(weights, pattern, replacement)
    output.write(weights if output.dtype is None else cast(weights, output.dtype), options.source)
    return 0


def merge(options: Namespace) -> int:
    output = _Output(options)
    maps = [load(source, mmap=False) for source in options.sources]
    coefficients = options.coefficients and chain.from_iterable(options.coefficients)
    output.write(average(maps, coefficients, dtype=output.dtype), options.sources[0])
    return 0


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


class _Output:
    """Where a result goes, and how. It is checked before any source is opened, or downloaded."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._destination = Destination.of(options.output)
        size = options.max_shard_size
        self._shard_size = None if size is None else parse_size(size)
        self.dtype: DType | None = None
        if options.dtype is not None:
            self.dtype = floating_dtype(options.dtype, "--dtype")
        self._check_free(self._destination.name, self._destination.name + INDEX_SUFFIX)

    def write(self, weights: WeightMap, source: str) -> None:
        options, destination = self._options, self._destination
        with ExitStack() as stack:
            side_files = None
            if destination.is_model_folder and _is_model_folder(source):
                paths = find_side_files(source)
                self._check_free(*paths)
                side_files = stack.enter_context(tempfile.TemporaryDirectory(prefix="float-array-"))
                gather_side_files(paths, self.dtype, side_files)
            stack.enter_context(_no_empty_folders_left(destination.folder))
            executor = None
            if options.scheduler is not None:
                executor = stack.enter_context(_cluster(options.scheduler))
            save(
                weights,
                options.output,
                max_shard_size=self._shard_size,
                side_files_from=side_files,
                executor=executor,
                progress=on_terminal(),
            )
        print(f"wrote {printable(options.output)}: {summary(weights)}")

    def _check_free(self, *names: str) -> None:
        if not self._options.force:
            refuse_to_overwrite(*[os.path.join(self._destination.folder, name) for name in names])


def _is_model_folder(source: str) -> bool:
    if hub.is_hub(source):
        return "." not in os.path.basename(hub.HubPath.parse(source).inside)
    return os.path.isdir(os.path.expanduser(source))


@contextmanager
def _no_empty_folders_left(folder: str) -> Iterator[None]:
    """After a failure, remove the folders that the save made."""
    lineage = (Path(folder), *Path(folder).parents)
    absent = list(takewhile(lambda path: not path.exists(), lineage))
    try:
        yield
    except BaseException:
        for path in absent:
            with suppress(OSError):
                path.rmdir()
        raise


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    distributed = require("distributed", "dask", "--scheduler")
    from float_array.workers.dask import DaskExecutor

    with distributed.Client(address) as client:
        yield DaskExecutor(client)
