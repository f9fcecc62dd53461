"""`verified` and `damage_in` check checksums that `load` skips because they need a full read."""

from collections.abc import Iterator

from float_array._runtime.messages import format_list
from float_array._runtime.parallel import parallel_for
from float_array.errors import FormatError
from float_array.sources.base import Source
from float_array.sources.file import FileTensor
from float_array.weights.description import Damage
from float_array.weights.weight_map import WeightMap


def verified(weights: WeightMap) -> WeightMap:
    """Read the files of `weights`, verify their checksums, and return `weights`.

    Raises FormatError if a checksum fails.
    """
    for _, error in damage_in(weights):
        raise error
    return weights


def damage_in(weights: WeightMap) -> Iterator[tuple[list[str], FormatError]]:
    """Yield the affected tensor names and an error for each checksum of the files that fails."""
    found: list[Damage | None] = []
    parallel_for(lambda check: found.append(check()), weights._provenance.unverified)
    for damage in sorted(filter(None, found), key=lambda each: str(each.error)):
        names = [
            n for n, x in weights.items() if _is_stored_in(x._fa_source.resolve_nowait(), damage)
        ]
        affected = f" It holds {format_list(names, 5)}." if names else ""
        yield names, FormatError(f"{damage.error}{affected}")


def _is_stored_in(source: Source, damage: Damage) -> bool:
    """Return whether the tensor behind `source` starts inside the corrupt byte range."""
    while not isinstance(source, FileTensor):
        inner = getattr(source, "source", None) or getattr(source, "packed", None)
        if inner is None:
            return False
        source = inner.resolve_nowait()
    return source.file is damage.file and damage.start <= source.offset < damage.stop
