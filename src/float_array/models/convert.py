"""Plans what the `convert` and `merge` commands write: the weights of each part, and side files.

Side files are the config, the tokenizer and the other files that a library needs to load the
result. Nothing is written here.
"""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from float_array._runtime.messages import format_list, printable, quoted, warn
from float_array.base.dtypes import DType
from float_array.checkpoints import filenames
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.distributed.rank_state import RANKS_KEY
from float_array.checkpoints.filenames import library_name
from float_array.checkpoints.load import load, load_from, verified, with_description
from float_array.checkpoints.model_folder import (
    ModelFolder,
    SideFiles,
    is_weights,
    same_content,
    warn_not_copied,
)
from float_array.checkpoints.side_files import plan_side_files, weights_name
from float_array.errors import FormatError, ShapeError
from float_array.hf.config import differing_keys
from float_array.hf.tokenizer import TOKENIZER_FILE, token_ids
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import join_path
from float_array.weights.description import format_skipped
from float_array.weights.weight_map import WeightMap

_VARIANT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

# Config files that a library loads if it finds them, so those of an old model must be removed.
_CONFIGS = re.compile(r"((adapter|generation|(hf_)?quant(ize)?)_config|modules|model_index)\.json")

# Matches "name kind" of a skipped entry that is a model or a tensor, and not just a setting.
_HOLDS_WEIGHTS = re.compile(
    r"^(model|module|net|ema) |torch\._utils\._rebuild|torch\.nn\.parallel"
    r"|torch\.nn\.modules\.(linear|conv|container|transformer|rnn|sparse)"
)


class Part(NamedTuple):
    """The weights of one part of a model, such as a pipeline's "unet", and where to save them."""

    subfolder: str  # empty for the model's top folder
    weights: WeightMap
    destination: Destination
    shardable: bool = True


class ConversionPlan(NamedTuple):
    """The weights and side files that a conversion will write, or remove, at its destination."""

    parts: list[Part]
    side_files: SideFiles
    unrelated: list[str]  # files that remain at the destination, but belong to another model


MakeWeights = Callable[[str, list[WeightMap]], WeightMap]


def plan_conversion(
    sources: Sequence[str], destination: Destination, make: MakeWeights, dtype: DType | None
) -> ConversionPlan:
    """Plan how to write one model that is computed from one or more source models.

    Args:
        sources: The paths or URLs of the models. Side files are copied from the first.
        destination: The model folder or file to write.
        make: Called for each part as `make(subfolder, weight_maps)`, with one weight map for each
            source. It returns the weights to write.
        dtype: The dtype that `make` casts to, if any. It can affect the name of the weight file.
    """
    is_folder = destination.is_model_folder
    models = [_source_folder(source, is_folder and i == 0) for i, source in enumerate(sources)]
    first = models[0]
    checkpoints = [part.subdir for part in first.parts if part.entry] if first else []
    if first is None or not is_folder or not checkpoints:
        weights = _check_complete(make("", [_load_source(source) for source in sources]))
        if state := weights._provenance.rank_state:
            warn(f"{printable(state)}, which has the values that differ by rank, was left out.")
        for model in filter(None, models):
            if first is not None and model is not first:
                _check_side_files(first, model)
            warn_not_copied(model, [name for name in _uncopied_files(model) if is_weights(name)])
        destination, files = plan_side_files(destination, None)
        return ConversionPlan([Part("", weights, destination)], files, [])
    labels = [printable(without_secrets(source)) for source in sources]
    for label, source_folder in zip(labels, models, strict=True):
        subfolders = [p.subdir for p in source_folder.parts if p.entry] if source_folder else [""]
        if unshared := sorted({*subfolders} ^ {*checkpoints}):
            raise ShapeError(
                f"Only one of {labels[0]} and {label} has weights in "
                f"{format_list([x or '.' for x in unshared])}. Merge their common parts one by one."
            )
    result, copied = ConversionPlan([], {}, []), set[str]()
    for part in first.parts:
        counterparts = [x and {p.subdir: p for p in x.parts}.get(part.subdir) for x in models]
        target = destination
        if part.subdir:
            target = target._replace(folder=join_path(destination.folder, part.subdir))
        wanted = part.classify_files(part.entry)[0]
        files = part.copies(wanted, destination.folder)
        existing = ModelFolder.from_location(target.folder_location)
        in_place = existing is not None and existing.is_same(part)
        if part.entry:
            target = target._replace(name=_weights_name(part, in_place, dtype))
            target.store.target(target.path)  # raises now if the path cannot be written
            maps = [_load_source(x or path) for x, path in zip(counterparts, sources, strict=True)]
            # sentence-transformers reads the weights of its own modules from one file.
            is_module = part.subdir and filenames.MODULES in first.files
            shardable = not is_module or "tokenizer_config.json" in part.files
            weights = _check_complete(make(part.subdir, maps))
            result.parts.append(Part(part.subdir, weights, target, shardable))
            state = maps[0]._provenance.rank_state
            if state in part.files and len(maps) == 1 and not dtype and [*weights] == [*maps[0]]:
                weights.metadata[RANKS_KEY] = state
                files |= part.copies([state], destination.folder)
                copied.add(posixpath.join(part.subdir, state))
        for other in filter(None, counterparts[1:]):
            _check_side_files(part, other)
        if existing is not None:
            stale, unrelated = _classify_old_files(existing, part, target.name, wanted)
            files |= dict.fromkeys(existing.paths(stale))
            result.unrelated.extend(posixpath.join(part.subdir, name) for name in unrelated)
        result.side_files.update(files)
    for model in filter(None, models):
        removed = {path for path, content in result.side_files.items() if content is None}
        names = [x for x in _uncopied_files(model) if join_path(model.path, x) not in removed]
        warn_not_copied(model, [name for name in names if name not in copied])
    return result


def _source_folder(source: str, needed: bool) -> ModelFolder | None:
    """List the model folder at the input path `source`, or return None if it is not a folder.

    If the server cannot be reached, this raises if the listing is `needed`. Otherwise it warns and
    returns None.
    """
    try:
        return ModelFolder.of(source)
    except ConnectionError:  # offline, the hub's cache has weights but no file listing
        if needed:
            raise
        label = printable(without_secrets(source))
        warn(f"{label} cannot be listed, so its other files were not checked.")
        return None


def _load_source(source: ModelFolder | str) -> WeightMap:
    """Load an input of `convert` or `merge` from a path or a folder, and verify its checksums."""
    if isinstance(source, str):
        label, weights = without_secrets(source), load(source, mmap=False)
    else:
        label = source.label
        weights = load_from(source.location.child(source.entry or ""), mmap=False)
        config = source.json(filenames.CONFIG)
        with_description(weights, config, weights.description.adapter_config)
        weights._provenance = weights._provenance._replace(
            label=printable(label.rstrip("/" + os.sep))
        )
    if long := format_skipped(weights.description.long_metadata):
        warn(f"{printable(label)} has metadata that is too long to be copied: {long}.")
    return verified(weights)


def _check_complete(weights: WeightMap) -> WeightMap:
    """Return `weights`, or raise FormatError if `load` skipped an entry that contains weights."""
    skipped = weights.description.skipped
    if lost := [x for x in skipped if not weights or _HOLDS_WEIGHTS.search(" ".join(x))]:
        raise FormatError(
            f"The result would lack the weights that were skipped: {format_skipped(tuple(lost))}. "
            "Save a state_dict() of plain tensors instead, or select the rest."
        )
    return weights


def _uncopied_files(model: ModelFolder) -> list[str]:
    """Return the files of a model folder that a conversion does not copy."""
    return [posixpath.join(p.subdir, x) for p in model.parts for x in p.classify_files(p.entry)[1]]


def _weights_name(part: ModelFolder, in_place: bool, dtype: DType | None) -> str:
    """Return the file name for the converted weights of the model folder `part`.

    It is the name that the model's library, such as transformers or diffusers, looks for.
    """
    entry = filenames.checkpoint_of(os.path.basename(part.entry or ""))
    if entry.endswith(".delta"):
        return weights_name(part) or filenames.MODEL_FILE
    named = filenames.named_entry(part.json(filenames.CONFIG))
    if (named or in_place) and entry.endswith(".safetensors") and not library_name(entry):
        return entry
    variant_dtype = _VARIANT_DTYPES.get(filenames.split_variant(entry)[1] or "")
    keep_variant = dtype is None or variant_dtype in (None, dtype.name)
    return library_name(entry, variant=keep_variant) or filenames.MODEL_FILE


def _classify_old_files(
    existing: ModelFolder, part: ModelFolder, name: str, wanted: list[str]
) -> tuple[list[str], list[str]]:
    """Decide which files to delete from the folder `existing`, when a model is converted into it.

    `part` is the input folder, `name` is the new weights file, and `wanted` lists the side files
    that will be copied. Returns the files that must be deleted because a library would still load
    them, and the files that remain although they do not belong to the new model.
    """
    key = str.casefold if _ignores_case(existing) else str
    written = {*map(key, wanted)}
    others = [
        f for f in existing.files if not part.entry or key(filenames.checkpoint_of(f)) != key(name)
    ]
    if existing.is_same(part):
        old = part.entry and library_name(part.entry, variant=True)
        return [file for file in others if old and library_name(file, variant=True) == old], []
    stale = [file for file in others if library_name(file)]
    extra = [file for file in existing.classify_files(None)[0] if key(file) not in written]
    has_tokenizer = any(map(TOKENIZER_FILE.fullmatch, wanted))
    for file in extra:
        if _CONFIGS.fullmatch(file) or (has_tokenizer and TOKENIZER_FILE.fullmatch(file)):
            stale.append(file)
    extra += [file for file in others if is_weights(file)]
    subdirs = [x.subdir for x in existing.parts[1:]]
    extra += [f"{subdir}/" for subdir in subdirs if subdir.split("/")[0] not in part.folders]
    return stale, [file for file in extra if file not in stale]


def _ignores_case(folder: ModelFolder) -> bool:
    """Return whether names that differ only in case are the same file in `folder`."""
    unlisted = {name.swapcase() for name in folder.files}.difference(folder.files)
    return bool(unlisted) and folder.location.child(min(unlisted)).exists()


def _check_side_files(first: ModelFolder, other: ModelFolder) -> None:
    """Raise if two models to be merged have conflicting token ids. Warn about other differences."""
    first_files, other_files = (folder.classify_files(folder.entry)[0] for folder in (first, other))
    differences = [f"{quoted(x)} (in only one)" for x in sorted({*first_files} ^ {*other_files})]
    for name in filter(other_files.__contains__, first_files):
        paths = first.get(name), other.get(name)
        if same_content(*paths):
            continue
        try:
            a, b = map(filenames.read_json, paths)
        except FormatError:  # not a JSON file
            a = b = None
        if not isinstance(a, dict) or not isinstance(b, dict):
            differences += [quoted(name)] if a is None or a != b else []
        elif name == filenames.CONFIG and first.entry:
            continue  # the merge itself warns about differences in this file
        elif keys := differing_keys(a, b):
            differences.append(f"{quoted(name)} ({format_list(keys, 5)})")
    if not differences:
        return
    a, b = token_ids(first.read), token_ids(other.read)
    if moved := [token for token in a if b.get(token, a[token]) != a[token]]:
        raise ShapeError(
            f"{printable(first.label)} and {printable(other.label)} have different vocabularies: "
            f"{format_list(moved, 3)} have different ids, so a merge would mix the embeddings of "
            "different tokens. Merge models that share a tokenizer, or pass only the weight files."
        )
    warn(
        f"Only the weights are merged. The other files come from {printable(first.label)}. "
        f"{printable(other.label)} differs in {', '.join(differences)}."
    )
