"""`float-array convert`, and the output that it shares with `merge`."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.imports import require_extra
from float_array._runtime.messages import format_list, printable, quoted, warn
from float_array.base.dtypes import DType, as_dtype
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.hf_filenames import CONFIG, index_names
from float_array.checkpoints.model_dir import keep_existing_docs
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.cli.output import on_terminal, refuse_to_overwrite, summary
from float_array.errors import DTypeError
from float_array.hf.config import Config
from float_array.hf.consistency import stacks_with_gaps
from float_array.hf.embeddings import HEAD
from float_array.hf.layers import layer_of, renumbered
from float_array.hf.precision import kept_in_float32
from float_array.hf.quantization import refuse_quantized
from float_array.kernels.checked_cast import floating_dtype
from float_array.models.cast import cast_except
from float_array.models.convert import Make, rewrite
from float_array.models.lora.apply import with_adapter
from float_array.models.lora.peft import Adapter
from float_array.models.quant.dequantize import dequantized
from float_array.weights.name_patterns import listed_folded, matcher
from float_array.weights.weight_map import WeightMap, plain_values


def convert(options: Namespace) -> int:
    output = Output(options)
    adapters = _adapters(options.lora, options.lora_scale)
    chooses = bool(options.select or options.exclude)
    has_top = False

    def converted(at: str, maps: list[WeightMap]) -> WeightMap:
        nonlocal has_top
        has_top |= not at
        if (chooses or options.rename or adapters) and not has_top:
            raise ValueError(
                "--select, --exclude, --rename and --lora take one part of a pipeline. "
                f"Name one, as {quoted(at)}."
            )
        weights = maps[0]
        kept = output.kept_in_float32(weights)
        if adapters and not at:
            weights = _adapted(weights, adapters, output.dtype)
        elif output.dtype is not None:
            # What cannot be dequantized is no obstacle if it is left out.
            with suppress(DTypeError) if chooses else nullcontext():
                weights = dequantized(weights, output.dtype)
        whole = weights
        if not at:
            weights = _without(_selected(weights, options.select), options.exclude)
        if output.dtype is not None:
            refuse_quantized(whole, "cast", among=weights)  # while it has all its names
            weights = cast_except(weights, output.dtype, _named_in(weights, kept))
        dropped = [name for name in whole if name not in weights]
        for pattern, replacement in () if at else options.rename:
            weights = _renamed(weights, pattern, replacement)
        is_model = output.is_model_folder and all(layer_of(x) or HEAD.search(x) for x in dropped)
        return _without_gaps(weights) if dropped and is_model else weights

    output.write([options.source], converted, _entries(options.set_config))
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
        weights = cast_except(dequantized(weights, wide), wide, ())
    for adapter, scale in adapters:
        weights = with_adapter(weights, adapter, scale)
    return weights


def _selected(weights: WeightMap, globs: list[str], option: str = "--select") -> WeightMap:
    for glob in globs:
        found = weights.select(glob)
        excludes_other = option == "--exclude" and (
            plain_values(found) or found.description.skipped
        )
        if not (found or excludes_other):
            raise _matches_nothing(option, glob, weights)
    return weights.select(*globs) if globs else weights


def _without(weights: WeightMap, globs: list[str]) -> WeightMap:
    """Less what the globs match. Scales go with their codes, and not otherwise."""
    if not globs:
        return weights
    gone = _selected(weights, globs, "--exclude")
    rest = weights.select(
        *[name for name in (*weights, *plain_values(weights)) if name not in gone]
    )
    if scales := [name for name in rest if name in gone]:
        raise ValueError(
            f"--exclude would drop {listed_folded(scales, 3)}, without which the quantized weights "
            "mean nothing. Exclude those weights too, or dequantize them with --dtype."
        )
    is_excluded = matcher(globs, plain_values(weights))
    rest.description = weights.description._replace(
        skipped=tuple(x for x in weights.description.skipped if not is_excluded(x[0])),
        unselected=weights.description.unselected.union(filter(is_excluded, plain_values(weights))),
    )
    return rest


def _without_gaps(weights: WeightMap) -> WeightMap:
    """A model that has lost some layers, with the others numbered as a config can describe."""
    config = weights.description.read_config() or {}
    if stacks := [stack.name for stack in stacks_with_gaps(config, weights)]:
        warn(f"The remaining layers of {format_list(stacks)} are renumbered from 0.")
    return weights.rename(renumbered(weights, stacks))


def _named_in(weights: WeightMap, names: list[str]) -> list[str]:
    """Those tensors, though an adapter may have added a prefix to their names."""
    former, wanted = weights.description.former_names, {*names}
    return [name for name in weights if former.get(name, name) in wanted]


def _entries(settings: list[str]) -> dict[str, Any]:
    entries = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        try:
            entries[key] = json.loads(text if key else "")
        except (ValueError, RecursionError):
            raise ValueError(
                f"--set-config takes KEY=JSON, not {quoted(setting)}. Text needs double quotes, "
                """as in 'hidden_act="gelu"', and null removes an entry."""
            ) from None
    return entries


def _renamed(weights: WeightMap, pattern: str, replacement: str) -> WeightMap:
    try:
        regex = re.compile(pattern)
        if not any(map(regex.search, weights)):
            raise _matches_nothing("--rename", pattern, weights)
        return weights.rename(partial(regex.sub, replacement))
    except (re.error, IndexError) as error:
        raise ValueError(f"--rename {quoted(pattern)} {quoted(replacement)}: {error}.") from None


def _matches_nothing(option: str, pattern: str, weights: WeightMap) -> ValueError:
    return ValueError(f"{option} {quoted(pattern)} matches none of {format_list(weights, 3)}.")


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
        self.is_model_folder = self._destination.is_model_folder
        self._check_free([self._destination])

    def kept_in_float32(self, source: WeightMap) -> list[str]:
        """The tensors of a source, as it was released, that --dtype leaves."""
        if self.dtype is None or self._options.cast_all:
            return []
        return kept_in_float32(source, self.dtype)

    def write(self, sources: Sequence[str], make: Make, entries: Config | None = None) -> None:
        options = self._options
        parts, side_files, strangers = rewrite(sources, self._destination, make, self.dtype)
        if not options.force:
            side_files = keep_existing_docs(side_files, self._destination.store)
        self._check_free([part.destination for part in parts], *side_files)
        with ExitStack() as stack:
            paths = [*side_files, *[part.destination.path for part in parts]]
            stack.enter_context(_no_empty_folders_left(paths))
            executor = None
            if options.scheduler is not None:
                executor = stack.enter_context(_cluster(options.scheduler))
            first, *others = [
                SavePlan(
                    part.weights,
                    part.destination,
                    SaveOptions(
                        max_shard_size=self._shard_size if part.shardable else None,
                        side_files=side_files,
                        config=None if part.at else entries,
                        executor=executor,
                        progress=on_terminal(),
                    ),
                )
                for part in parts
            ]
            if entries and parts[0].at:
                raise ValueError(
                    f"--set-config takes one part of a pipeline, as {quoted(parts[0].at)}."
                )
            side_files = run_shielded(first.side_files, *others)
            # A config that is waiting in a model folder is only corrected.
            spared = CONFIG if self.is_model_folder else None
            self._check_free([], *[x for x in side_files if os.path.basename(x) != spared])
            run_shielded(first.run, *others)
        folder = self._destination.folder
        if gone := [
            os.path.relpath(path, folder) for path, new in side_files.items() if new is None
        ]:
            warn(
                f"Removed with the model that was in {printable(options.output)}: "
                f"{format_list(gone)}."
            )
        if strangers := [x for x in strangers if os.path.join(folder, x) not in side_files]:
            warn(
                f"Still in {printable(options.output)}, but not of this model: "
                f"{format_list(strangers)}."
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
    distributed = require_extra("distributed", "dask", "--scheduler")
    from float_array.workers.dask.executor import DaskExecutor

    with distributed.Client(address) as client:
        yield DaskExecutor(client)
