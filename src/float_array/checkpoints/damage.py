"""Checksums that `load` leaves untested, because testing them takes a read of the whole file."""

from collections.abc import Iterator

from float_array._runtime.messages import format_list
from float_array._runtime.parallel import parallel_for
from float_array.errors import FormatError
from float_array.sources.base import Source
from float_array.sources.file import FileTensor
from float_array.weights.description import Damage
from float_array.weights.weight_map import WeightMap


def verified(weights: WeightMap) -> WeightMap:
    """`weights`, once its files have passed those checksums. Reads them all."""
    for _, error in damage_in(weights):
        raise error
    return weights


def damage_in(weights: WeightMap) -> Iterator[tuple[list[str], FormatError]]:
    """Each checksum that fails, with the names of the tensors that it covers."""
    found: list[Damage | None] = []
    parallel_for(lambda test: found.append(test()), weights._provenance.unverified)
    for damage in sorted(filter(None, found), key=lambda each: str(each.error)):
        names = [n for n, x in weights.items() if _lies_in(x._fa_source.resolve_nowait(), damage)]
        holds = f" It holds {format_list(names, 5)}." if names else ""
        yield names, FormatError(f"{damage.error}{holds}")


def _lies_in(source: Source, damage: Damage) -> bool:
    while not isinstance(source, FileTensor):
        inner = getattr(source, "source", None) or getattr(source, "packed", None)
        if inner is None:
            return False
        source = inner.resolve_nowait()
    return source.file is damage.file and damage.start <= source.offset < damage.stop
