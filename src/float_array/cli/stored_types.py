"""How a model's tensors are stored, for the report of `inspect`. No weights are read."""

from collections import Counter
from typing import NamedTuple

from float_array.errors import FloatArrayError
from float_array.formats.gguf import quantized_storage
from float_array.hf.config import with_config
from float_array.hf.quantization import quantization_of
from float_array.models.quant.dequantize import dequantize
from float_array.models.quant.schemes import find_layers
from float_array.weights.weight_map import WeightMap


class Stored(NamedTuple):
    """The type, such as "Q4_K" or "int4", and the size of a quantized tensor in its file."""

    type: str
    nbytes: int


class Quantization(NamedTuple):
    """What `inspect` reports about a quantized model."""

    scheme: str
    tensors: dict[str, Stored]  # the tensors of codes, as far as their type is known
    problem: str | None = None  # why the model cannot be dequantized


def describe_quantization(weights: WeightMap) -> Quantization | None:
    """Return a model's scheme and the stored types of its codes, or None if it is not quantized."""
    blocks = {name: Stored(*x) for name, y in weights.items() if (x := quantized_storage(y))}
    if blocks:
        sizes: Counter[str] = Counter()
        for stored in blocks.values():
            sizes[stored.type] += stored.nbytes
        return Quantization(f"GGUF ({', '.join(kind for kind, _ in sizes.most_common())})", blocks)
    if isinstance(weights.description.config, FloatArrayError):  # `load` has warned of it
        weights = with_config(weights, None)
    if (found := quantization_of(weights)) is None:
        return None
    try:
        layers = find_layers(weights)
        dequantize(weights)  # lazy; raises if some codes belong to no layer
    except FloatArrayError as error:
        return Quantization(found.scheme, {}, str(error))
    tensors = {}
    for layer in layers:
        codes = weights[name := layer.stored[0]]
        tensors[name] = Stored(layer.stored_type or codes.dtype.name, codes.nbytes)
    schemes = Counter(layer.scheme for layer in layers).most_common()
    return Quantization(", ".join(scheme for scheme, _ in schemes) or found.scheme, tensors)
