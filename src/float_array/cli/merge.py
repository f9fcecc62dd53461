"""`float-array merge`."""

from argparse import Namespace
from itertools import chain

from float_array._runtime.messages import quoted, warn
from float_array.cli.convert import Output
from float_array.hf.quantization import quantized
from float_array.kernels.sums import working_dtype
from float_array.models.align_names import lined_up, without_head
from float_array.models.cast import cast_except
from float_array.models.merge.methods import merge, merge_settings
from float_array.models.merge.unmerged import with_first_integers
from float_array.models.quant.dequantize import dequantized
from float_array.storage.remote.obstore_client import without_secrets
from float_array.weights.weight_map import WeightMap


def run(options: Namespace) -> int:
    output = Output(options)
    count, has_base = len(options.sources), options.base is not None
    sources = [*options.sources, *[options.base] * has_base]
    labels = list(map(without_secrets, sources))
    density = options.density
    numbers = {
        "coefficients": options.coefficients and list(chain.from_iterable(options.coefficients)),
        "density": density[0] if density and len(density) == 1 else density,
        "t": options.t,
        "scale": options.scale,
    }
    merge_settings(options.method, count, has_base, numbers, options.seed)  # before any download

    def merged(at: str, maps: list[WeightMap]) -> WeightMap:
        wide = None if output.dtype is None else working_dtype([output.dtype])
        kept = output.kept_in_float32(maps[0])
        # Dequantized, the first no longer shows what its release kept in float32.
        casts_later = options.cast_all or quantized(maps[0]) is not None
        maps, notes = lined_up([dequantized(weights, wide) for weights in maps], labels)
        base = None
        if has_base:
            base, dropped = without_head(maps[-1], maps[0], labels[-1])
            maps[-1], notes = base, notes + dropped
        result = merge(
            maps[:count],
            options.method,
            base=base,
            seed=options.seed,
            dtype=wide if casts_later else output.dtype,
            **numbers,
        )
        if casts_later and output.dtype is not None:
            result = cast_except(result, output.dtype, kept)
        if notes:
            warn(f"Lined up{f' in {quoted(at)}' if at else ''}: {'; '.join(notes)}.")
        return with_first_integers(result, maps)

    output.write(sources, merged)
    return 0
