"""Loads models that have several parts, such as diffusers pipelines and sentence transformers.

Each part has its weights in a subfolder, such as "unet".
"""

from contextlib import suppress

from float_array.checkpoints.filenames import MODULES, PIPELINE
from float_array.checkpoints.load import load, load_from
from float_array.checkpoints.model_folder import ModelFolder
from float_array.weights.weight_map import WeightMap


def load_parts(source: str, download: bool | None = None) -> dict[str, WeightMap]:
    """Load each component of a model, such as a pipeline's "unet", as a weight map by subfolder.

    The key is "" for the weights in the top folder, and for a model that is a single checkpoint.
    """
    with suppress(ConnectionError):  # offline, the hub's cache has weights but no file listing
        folder = ModelFolder.of(source, download=download)
        if folder is not None and {PIPELINE, MODULES} & set(folder.files):
            parts = [part for part in folder.parts if part.entry]
            if any(part.subdir for part in parts):
                files = {part.subdir: part.location.child(part.entry or "") for part in parts}
                return {name: load_from(file, mmap=False) for name, file in files.items()}
    return {"": load(source, mmap=False, download=download)}


def name_in_part(subfolder: str, name: str) -> str:
    """Return a tensor's name prefixed with its part's subfolder, as in "unet/conv_in.weight"."""
    return f"{subfolder}/{name}" if subfolder else name


def with_part_prefix(subfolder: str, weights: WeightMap) -> WeightMap:
    """Return `weights` with `subfolder` put before each name, as in "unet/conv_in.weight"."""
    if not subfolder:
        return weights
    named = weights.rename(lambda name: name_in_part(subfolder, name))
    skipped = tuple((name_in_part(subfolder, n), kind) for n, kind in weights.description.skipped)
    named.description = named.description._replace(skipped=skipped)
    return named


def join_parts(parts: dict[str, WeightMap]) -> WeightMap:
    """Combine the weight maps of a model's components, such as a pipeline's "unet", into one.

    Each tensor's name must already start with the subfolder of its component.
    """
    if list(parts) == [""]:
        return parts[""]
    whole = WeightMap()
    for subfolder, part in parts.items():
        whole.update(part)
        whole.metadata.update({name_in_part(subfolder, k): x for k, x in part.metadata.items()})
        whole.description = whole.description._replace(
            skipped=whole.description.skipped + part.description.skipped,
            long_metadata=whole.description.long_metadata + part.description.long_metadata,
        )
    return whole
