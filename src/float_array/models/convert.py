"""Models made from models: part by part, with the files that their library needs."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from float_array._runtime.messages import format_list, printable, warn
from float_array.base.dtypes import DType
from float_array.checkpoints import hf_filenames
from float_array.checkpoints.damage import verified
from float_array.checkpoints.destination import Destination
from float_array.checkpoints.distributed.rank_state import RANKS_KEY
from float_array.checkpoints.load import load, load_from, with_description
from float_array.checkpoints.model_dir import Folder, SideFiles, is_weights, warn_left_out
from float_array.checkpoints.model_dir_write import place, weights_name
from float_array.errors import FormatError, ShapeError
from float_array.hf.tokenizer import TOKENIZER_FILE
from float_array.models.merge.unmerged import check_side_files
from float_array.storage.remote.obstore_client import without_secrets
from float_array.storage.store import Location
from float_array.weights.description import described
from float_array.weights.weight_map import WeightMap

_VARIANT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}

# Files that a library acts on if it finds them, so that another model's must not stay.
_SETTINGS = re.compile(r"((adapter|generation|(hf_)?quant(ize)?)_config|modules|model_index)\.json")

# The name and kind of a skipped thing that is a model or a tensor, as against a setting.
_HOLDS_WEIGHTS = re.compile(
    r"^(model|module|net|ema) |torch\._utils\._rebuild|torch\.nn\.parallel"
    r"|torch\.nn\.modules\.(linear|conv|container|transformer|rnn|sparse)"
)


class Part(NamedTuple):
    at: str  # its folder in the model, which is empty for the top
    weights: WeightMap
    destination: Destination
    shardable: bool = True


class Rewrite(NamedTuple):
    parts: list[Part]
    side_files: SideFiles
    strangers: list[str]  # files at the destination that stay, but are not of this model


Make = Callable[[str, list[WeightMap]], WeightMap]


def rewrite(
    sources: Sequence[str],
    destination: Destination,
    make: Make,
    dtype: DType | None,
) -> Rewrite:
    """What to write, with `make(where the part is, each source's map)` as each part's weights."""
    models = [_folder(s, destination.is_model_folder and not i) for i, s in enumerate(sources)]
    first = models[0]
    checkpoints = [part.at for part in first.parts if part.entry] if first else []
    if first is None or not destination.is_model_folder or not checkpoints:
        weights = _whole(make("", [_opened(source) for source in sources]))
        if state := weights._provenance.rank_state:
            warn(f"{printable(state)}, which has the values that differ by rank, was left out.")
        for model in filter(None, models):
            if first is not None and model is not first:
                check_side_files(first, model)
            warn_left_out(model, [name for name in _left_out(model) if is_weights(name)])
        destination, files = place(destination, None)
        return Rewrite([Part("", weights, destination)], files, [])
    labels = [printable(without_secrets(source)) for source in sources]
    for label, found in zip(labels, models, strict=True):
        theirs = [part.at for part in found.parts if part.entry] if found else [""]
        if odd := sorted({*theirs} ^ {*checkpoints}):
            raise ShapeError(
                f"Only one of {labels[0]} and {label} has weights in "
                f"{format_list([at or '.' for at in odd])}. Merge the parts that "
                "both have, one by one."
            )
    result, carried = Rewrite([], {}, []), set[str]()
    for part in first.parts:
        alike = [model and {p.at: p for p in model.parts}.get(part.at) for model in models]
        target = destination._replace(
            folder=os.path.join(destination.folder, part.at) if part.at else destination.folder
        )
        wanted = part.survey(part.entry)[0]
        files = part.copies(wanted, destination.folder)
        there = Folder.at_place(Location(target.store, target.folder))
        in_place = there is not None and there.is_same(part)
        if part.entry:
            target = target._replace(name=_weights_name(part, in_place, dtype))
            target.store.target(target.path)
            maps = [_opened(like or s) for like, s in zip(alike, sources, strict=True)]
            # sentence-transformers reads the weights of its own modules from one file.
            own = hf_filenames.MODULES in first.files and "tokenizer_config.json" not in part.files
            weights = _whole(make(part.at, maps))
            result.parts.append(Part(part.at, weights, target, not (part.at and own)))
            state = maps[0]._provenance.rank_state
            if state in part.files and len(maps) == 1 and not dtype and [*weights] == [*maps[0]]:
                weights.metadata[RANKS_KEY] = state
                files |= part.copies([state], destination.folder)
                carried.add(os.path.join(part.at, state))
        for other in filter(None, alike[1:]):
            check_side_files(part, other)
        if there is not None:
            stale, strangers = _outdated(there, part, target.name, wanted)
            files |= dict.fromkeys(there.paths(stale))
            result.strangers.extend(os.path.join(part.at, name) for name in strangers)
        result.side_files.update(files)
    for model in filter(None, models):
        gone = {path for path, content in result.side_files.items() if content is None}
        left = [name for name in _left_out(model) if os.path.join(model.path, name) not in gone]
        warn_left_out(model, [name for name in left if name not in carried])
    return result


def _folder(source: str, needed: bool) -> Folder | None:
    try:
        return Folder.of(source)
    except ConnectionError:  # offline, the weights can come from the hub's cache, but no listing
        if needed:
            raise
        label = printable(without_secrets(source))
        warn(f"{label} cannot be listed, so its other files were not looked at.")
        return None


def _opened(source: Folder | str) -> WeightMap:
    if isinstance(source, str):
        label, weights = without_secrets(source), load(source, mmap=False)
    else:
        label, weights = source.label, load_from(source.place.child(source.entry or ""), mmap=False)
        with_description(
            weights, source.json(hf_filenames.CONFIG), weights.description.adapter_config
        )
        weights._provenance = weights._provenance._replace(label=printable(label.rstrip("/")))
    if long := weights.description.long_metadata:
        warn(f"{printable(label)} has metadata that is too long to come along: {described(long)}.")
    return verified(weights)


def _whole(weights: WeightMap) -> WeightMap:
    """`weights`, unless what `load` skipped is the model, or a part of it."""
    skipped = weights.description.skipped
    if lost := [
        thing for thing in skipped if not weights or _HOLDS_WEIGHTS.search(" ".join(thing))
    ]:
        raise FormatError(
            f"The result would lack the weights that were skipped: {described(tuple(lost))}. "
            "Save a state_dict() of plain tensors instead, or select the rest."
        )
    return weights


def _left_out(model: Folder) -> list[str]:
    return [os.path.join(p.at, name) for p in model.parts for name in p.survey(p.entry)[1]]


def _weights_name(part: Folder, in_place: bool, dtype: DType | None) -> str:
    entry = hf_filenames.checkpoint_of(os.path.basename(part.entry or ""))
    if entry.endswith(".delta"):
        return weights_name(part) or hf_filenames.MODEL_FILE
    named = hf_filenames.named_entry(part.json(hf_filenames.CONFIG))
    if (
        (named or in_place)
        and entry.endswith(".safetensors")
        and not hf_filenames.library_name(entry)
    ):
        return entry
    promised = _VARIANT_DTYPES.get(hf_filenames.split_variant(entry)[1] or "")
    still_true = dtype is None or promised in (None, dtype.name)
    return hf_filenames.library_name(entry, variant=still_true) or hf_filenames.MODEL_FILE


def _outdated(
    there: Folder, part: Folder, name: str, wanted: list[str]
) -> tuple[list[str], list[str]]:
    """What must go from a folder that `part` is written to as `name`, and what else is not its."""
    others = [f for f in there.files if not part.entry or hf_filenames.checkpoint_of(f) != name]
    if there.is_same(part):
        old = part.entry and hf_filenames.library_name(part.entry, variant=True)
        return [
            file for file in others if old and hf_filenames.library_name(file, variant=True) == old
        ], []
    stale = [file for file in others if hf_filenames.library_name(file)]
    beside = [file for file in there.survey(None)[0] if file not in wanted]
    has_tokenizer = any(map(TOKENIZER_FILE.fullmatch, wanted))
    for file in beside:
        if _SETTINGS.fullmatch(file) or (has_tokenizer and TOKENIZER_FILE.fullmatch(file)):
            stale.append(file)
    beside += [file for file in others if is_weights(file)]
    beside += [f"{old.at}/" for old in there.parts[1:] if old.at.split("/")[0] not in part.folders]
    return stale, [file for file in beside if file not in stale]
