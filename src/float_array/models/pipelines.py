"""A model of several parts, opened whole: a diffusers pipeline, or a sentence transformer."""

from contextlib import suppress

from float_array.checkpoints.hf_filenames import MODULES, PIPELINE
from float_array.checkpoints.load import load, load_from
from float_array.checkpoints.model_dir import Folder
from float_array.weights.weight_map import WeightMap


def load_parts(source: str, download: bool | None = None) -> dict[str, WeightMap]:
    """Each part that has weights, by its folder. That is empty for the top, and for a file."""
    with suppress(ConnectionError):  # offline, the hub's cache has weights, but no listing
        folder = Folder.of(source, download=download)
        if folder is not None and {PIPELINE, MODULES} & set(folder.files):
            parts = [part for part in folder.parts if part.entry]
            if any(part.at for part in parts):
                return {
                    part.at: load_from(part.place.child(part.entry or ""), mmap=False)
                    for part in parts
                }
    return {"": load(source, mmap=False, download=download)}


def in_part(at: str, name: str) -> str:
    """What a part's tensor is called in the whole, such as "unet/conv_in.weight"."""
    return f"{at}/{name}" if at else name


def named_in_whole(at: str, weights: WeightMap) -> WeightMap:
    if not at:
        return weights
    named = weights.rename(lambda name: in_part(at, name))
    skipped = tuple((in_part(at, name), kind) for name, kind in weights.description.skipped)
    named.description = named.description._replace(skipped=skipped)
    return named


def joined_parts(parts: dict[str, WeightMap]) -> WeightMap:
    """One map of parts that are `named_in_whole`."""
    if list(parts) == [""]:
        return parts[""]
    whole = WeightMap()
    for at, part in parts.items():
        whole.update(part)
        whole.metadata.update({in_part(at, key): text for key, text in part.metadata.items()})
        whole.description = whole.description._replace(
            skipped=whole.description.skipped + part.description.skipped,
            long_metadata=whole.description.long_metadata + part.description.long_metadata,
        )
    return whole
