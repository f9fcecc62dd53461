"""The commands that write a model: `float-array convert` and `float-array merge`."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.imports import require_extra
from float_array._runtime.messages import format_list, printable, quoted, warn
from float_array.base.dtypes import DType, as_dtype
from float_array.checkpoints.destination import Destination, parse_size
from float_array.checkpoints.filenames import CONFIG, index_names
from float_array.checkpoints.model_folder import keep_existing_docs
from float_array.checkpoints.save_plan import SaveOptions, SavePlan
from float_array.cli.output import on_terminal, refuse_to_overwrite, summary
from float_array.cli.quantize import Quantizer
from float_array.errors import DTypeError
from float_array.hf.config import Config
from float_array.hf.consistency import stacks_with_gaps
from float_array.hf.embeddings import HEAD
from float_array.hf.layers import layer_of, renumbered
from float_array.hf.precision import kept_in_float32
from float_array.hf.quantization import quantization_of, refuse_quantized
from float_array.kernels.casts import floating_dtype
from float_array.kernels.sums import working_dtype
from float_array.models.align import align_names, drop_unused_head
from float_array.models.cast import cast_except
from float_array.models.convert import MakeWeights, plan_conversion
from float_array.models.lora.apply import with_adapter
from float_array.models.lora.peft import Adapter
from float_array.models.merge.common import with_first_integers
from float_array.models.merge.methods import merge, merge_settings
from float_array.models.quant.dequantize import dequantize_if_needed
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import join_path
from float_array.system import long_path
from float_array.weights.name_patterns import compile_globs, format_names
from float_array.weights.weight_map import WeightMap, plain_values


def run_convert(options: Namespace) -> int:
    output = _Output(options)
    adapters = _open_adapters(options.lora, options.lora_scale)
    has_selection = bool(options.select or options.exclude)
    has_top = False

    def convert_part(subfolder: str, maps: list[WeightMap]) -> WeightMap:
        nonlocal has_top
        has_top |= not subfolder
        if (has_selection or options.rename or adapters) and not has_top:
            raise ValueError(
                "--select, --exclude, --rename and --lora take one part of a pipeline. "
                f"Give the subfolder of a part, such as {quoted(subfolder)}."
            )
        weights = maps[0]
        float32_names = output.kept_in_float32(weights)
        quantizer = output.quantizer_for(subfolder, has_top)
        if quantizer and quantizer.keeps_scheme(weights):
            weights = quantizer.fold(weights, partial(_apply_adapters, adapters=adapters))
            quantizer = None
        elif adapters and not subfolder:
            if quantizer and quantization_of(weights):
                quantizer.check_update(weights, partial(_apply_adapters, adapters=adapters))
            weights = _apply_adapters(weights, adapters, output.dtype)
        elif output.dtype is not None:
            # A layer that cannot be dequantized is not an error if the selection drops it.
            with suppress(DTypeError) if has_selection else nullcontext():
                weights = dequantize_if_needed(weights, output.dtype)
        full_model = weights
        if not subfolder:
            weights = _apply_excludes(_selected(weights, options.select), options.exclude)
        if output.dtype is not None:
            refuse_quantized(full_model, "cast", among=weights)  # needs the names of dropped scales
            weights = cast_except(weights, output.dtype, _current_names(weights, float32_names))
        dropped = [name for name in full_model if name not in weights]
        for pattern, replacement in () if subfolder else options.rename:
            weights = _renamed(weights, pattern, replacement)
        is_model = output.is_model_folder and all(layer_of(x) or HEAD.search(x) for x in dropped)
        weights = _without_gaps(weights) if dropped and is_model else weights
        return quantizer.apply(weights) if quantizer else weights

    output.write([options.source], convert_part, _parse_config_entries(options.set_config))
    return 0


def run_merge(options: Namespace) -> int:
    output = _Output(options)
    count, has_base = len(options.sources), options.base is not None
    sources = [*options.sources, *[options.base] * has_base]
    labels = list(map(without_secrets, sources))
    density = options.density
    method_options = {
        "coefficients": options.coefficients and list(chain.from_iterable(options.coefficients)),
        "density": density[0] if density and len(density) == 1 else density,
        "t": options.t,
        "scale": options.scale,
    }
    # Check the options before anything is downloaded.
    merge_settings(options.method, count, has_base, method_options, options.seed)

    has_top = False

    def quantize_part(subfolder: str, maps: list[WeightMap]) -> WeightMap:
        nonlocal has_top
        has_top |= not subfolder
        if (quantizer := output.quantizer_for(subfolder, has_top)) is None:
            return merge_part(subfolder, maps)
        if not quantizer.keeps_scheme(maps[0]):
            return quantizer.apply(merge_part(subfolder, maps))
        others = [dequantize_if_needed(weights, as_dtype("float32")) for weights in maps[1:]]
        return quantizer.fold(
            maps[0], lambda first: merge_part(subfolder, [first, *others]), "merge's change"
        )

    def merge_part(subfolder: str, maps: list[WeightMap]) -> WeightMap:
        wide = None if output.dtype is None else working_dtype([output.dtype])
        float32_names = output.kept_in_float32(maps[0])
        # A dequantized model no longer shows which of its tensors were originally float32.
        casts_later = options.cast_all or quantization_of(maps[0]) is not None
        maps, notes = align_names([dequantize_if_needed(weights, wide) for weights in maps], labels)
        base = None
        if has_base:
            base, dropped = drop_unused_head(maps[-1], maps[0], labels[-1])
            maps[-1], notes = base, notes + dropped
        result = merge(
            maps[:count],
            options.method,
            base=base,
            seed=options.seed,
            dtype=wide if casts_later else output.dtype,
            **method_options,
        )
        if casts_later and output.dtype is not None:
            result = cast_except(result, output.dtype, float32_names)
        if notes:
            where = f" in {quoted(subfolder)}" if subfolder else ""
            warn(f"Names aligned{where}: {'; '.join(notes)}.")
        return with_first_integers(result, maps)

    output.write(sources, quantize_part)
    return 0


def _open_adapters(paths: list[str], scales: list[float]) -> list[tuple[Adapter, float]]:
    """Open the adapters given with `--lora`, and pair each with its `--lora-scale`."""
    if len(scales) not in (0, min(1, len(paths)), len(paths)):
        raise ValueError(
            f"There are {len(paths)} --lora options and {len(scales)} --lora-scale options. "
            "Give one scale for all the adapters, or one for each."
        )
    return list(zip(map(Adapter, paths), cycle(scales or [1.0])))


def _apply_adapters(
    weights: WeightMap, adapters: list[tuple[Adapter, float]], dtype: DType | None = None
) -> WeightMap:
    if dtype is not None:  # widen first, so that the sum is rounded only once, to `dtype`
        wide = as_dtype("float64" if dtype.itemsize > 4 else "float32")
        weights = cast_except(dequantize_if_needed(weights, wide), wide, ())
    for adapter, scale in adapters:
        weights = with_adapter(weights, adapter, scale)
    return weights


def _selected(weights: WeightMap, globs: list[str], option: str = "--select") -> WeightMap:
    """Return the tensors that match any of `globs`. Raise if one of the globs matches nothing."""
    for glob in globs:
        found = weights.select(glob)
        non_tensors = option == "--exclude" and (plain_values(found) or found.description.skipped)
        if not (found or non_tensors):
            raise _matches_nothing(option, glob, weights)
    return weights.select(*globs) if globs else weights


def _apply_excludes(weights: WeightMap, globs: list[str]) -> WeightMap:
    """Return `weights` without the entries that match the `--exclude` globs.

    Excluding a quantized weight also excludes its scales. Excluding only the scales is an error.
    """
    if not globs:
        return weights
    excluded = _selected(weights, globs, "--exclude")
    values = plain_values(weights)
    rest = weights.select(*[name for name in (*weights, *values) if name not in excluded])
    if scales := [name for name in rest if name in excluded]:
        raise ValueError(
            f"--exclude would drop {format_names(scales, 3)}, without which the quantized weights "
            "mean nothing. Exclude those weights too, or dequantize them with --dtype."
        )
    is_excluded = compile_globs(globs, values)
    rest.description = weights.description._replace(
        skipped=tuple(x for x in weights.description.skipped if not is_excluded(x[0])),
        unselected=weights.description.unselected.union(filter(is_excluded, values)),
    )
    return rest


def _without_gaps(weights: WeightMap) -> WeightMap:
    """Renumber a model's layers from 0 after some were dropped, so that a config can count them."""
    config = weights.description.read_config() or {}
    if stacks := [stack.name for stack in stacks_with_gaps(config, weights)]:
        warn(f"The remaining layers of {format_list(stacks)} are renumbered from 0.")
    return weights.rename(renumbered(weights, stacks))


def _current_names(weights: WeightMap, names: list[str]) -> list[str]:
    """Return the names in `weights` of the tensors that had one of `names` in their checkpoint.

    The names can differ, because merging a LoRA adapter may add a prefix.
    """
    loaded_names, wanted = weights.description.former_names, {*names}
    return [name for name in weights if loaded_names.get(name, name) in wanted]


def _parse_config_entries(settings: list[str]) -> dict[str, Any]:
    """Parse the `--set-config KEY=JSON` options into a dict."""
    entries = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        try:
            entries[key] = json.loads(text if key else "")
        except (ValueError, RecursionError):
            raise ValueError(
                f"--set-config takes KEY=JSON, not {quoted(setting)}. Text needs double quotes, "
                """as in 'hidden_act="gelu"' (in cmd.exe, hidden_act=\\"gelu\\"), """
                "and null removes an entry."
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


class _Output:
    """The destination and output options of `convert` and `merge`.

    The constructor checks them, so that a mistake is reported before any source is downloaded.
    """

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._destination = Destination.of(options.output)
        size = options.max_shard_size
        self._shard_size = None if size is None else parse_size(size)
        self.dtype = None if options.dtype is None else floating_dtype(options.dtype, "--dtype")
        self.is_model_folder = self._destination.is_model_folder
        self._quantizer = Quantizer.from_options(options, self.is_model_folder)
        self._refuse_overwrite([self._destination])

    def quantizer_for(self, subfolder: str, has_top: bool) -> Quantizer | None:
        """Return the quantizer for a part of a model. Only the top folder's part is quantized.

        `has_top` says whether the top folder has weights, which a diffusers pipeline's does not.
        """
        if self._quantizer and not has_top:
            raise ValueError(
                "--quantize takes one part of a pipeline. Give the subfolder of a part that "
                "transformers loads, such as a text encoder."
            )
        return None if subfolder else self._quantizer

    def kept_in_float32(self, source: WeightMap) -> list[str]:
        """Return the names of the tensors of a model that must stay in float32 despite `--dtype`.

        `source` must be the model as it was loaded, before any cast or dequantization.
        """
        if self.dtype is None or self._options.cast_all:
            return []
        return kept_in_float32(source, self.dtype)

    def write(
        self, sources: Sequence[str], make: MakeWeights, entries: Config | None = None
    ) -> None:
        """Compute a model from the models at the paths `sources`, and save it with its side files.

        `make(subfolder, weight_maps)` returns the weights of each component, such as a pipeline's
        "unet", from that component of each source. `entries` are set in config.json. No component
        is committed until all have been written.
        """
        options = self._options
        parts, side_files, unrelated = plan_conversion(sources, self._destination, make, self.dtype)
        if not options.force:
            side_files = keep_existing_docs(side_files, self._destination.store)
        self._refuse_overwrite([part.destination for part in parts], *side_files)
        paths = [*side_files, *[part.destination.path for part in parts]]
        with _remove_folders_on_error(paths), _cluster(options.scheduler) as executor:
            common = SaveOptions(side_files=side_files, executor=executor, progress=on_terminal())
            plans = []
            for subfolder, weights, destination, shardable in parts:
                size = self._shard_size if shardable else None
                own = common._replace(max_shard_size=size, config=None if subfolder else entries)
                plans.append(SavePlan(weights, destination, own))
            first, *others = plans
            if entries and parts[0].subfolder:
                example = quoted(parts[0].subfolder)
                raise ValueError(f"--set-config takes one part of a pipeline, such as {example}.")
            side_files = run_shielded(first.side_files, *others)
            # A config.json that is already in a model folder is corrected, which needs no --force.
            exempt = CONFIG if self.is_model_folder else None
            self._refuse_overwrite([], *[x for x in side_files if os.path.basename(x) != exempt])
            run_shielded(first.run, *others)
        folder, label = self._destination.folder, printable(options.output)
        inside = join_path(folder, "")
        if removed := [x.removeprefix(inside) for x, new in side_files.items() if new is None]:
            warn(f"Removed with the model that was in {label}: {format_list(removed)}.")
        if unrelated := [x for x in unrelated if join_path(folder, x) not in side_files]:
            warn(f"Still in {label}, but not part of this model: {format_list(unrelated)}.")
        for subfolder, weights, *_ in parts:
            where = join_path(options.output, subfolder) if subfolder else options.output
            print(f"wrote {printable(where)}: {summary(weights)}")
        if self._quantizer and self._quantizer.report:
            print(self._quantizer.report)

    def _refuse_overwrite(self, destinations: list[Destination], *paths: str) -> None:
        """Raise if a destination or a path already exists, unless `--force` was given."""
        if not self._options.force:
            for destination in destinations:
                indexes = index_names(destination.path)
                refuse_to_overwrite(destination.path, *indexes, store=destination.store)
            refuse_to_overwrite(*paths, store=self._destination.store)


@contextmanager
def _remove_folders_on_error(paths: Iterable[str]) -> Iterator[None]:
    """If the `with` body raises, remove the empty parent folders of `paths` that it created."""
    folders = {folder for path in paths for folder in Path(path).parents}
    absent = [folder for folder in folders if not os.path.exists(long_path(str(folder)))]
    try:
        yield
    except BaseException:
        for folder in sorted(absent, reverse=True):
            with suppress(OSError):
                os.rmdir(long_path(str(folder)))
        raise


@contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    """Connect to the Dask scheduler at `address` and yield an executor, or None if no address."""
    if address is None:
        yield None
        return
    distributed = require_extra("distributed", "dask", "--scheduler")
    from float_array.workers.dask.executor import DaskExecutor

    with distributed.Client(address) as client:
        yield DaskExecutor(client)
