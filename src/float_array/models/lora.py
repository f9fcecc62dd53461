"""A LoRA adapter, folded into its base."""

from collections.abc import Hashable
from functools import partial
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.caller import warn
from float_array._runtime.text import listed, quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.lazy import blockwise
from float_array.arrays.weight_map import WeightMap, as_weights
from float_array.checkpoints.packed import is_packed
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.kernels.dtypes import NDArray, is_floating
from float_array.kernels.rounding import rounded, widened
from float_array.models.adapter import Adapter
from float_array.models.configs import corrected, setting
from float_array.models.dequantize import dequantized
from float_array.models.low_rank import folded
from float_array.models.module_names import places
from float_array.models.vocabulary import TIED, Vocabulary, vocabulary_of

# transformers' Conv1D is a linear layer that keeps its weight transposed.
_CONV1D_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


class _Factors(NamedTuple):
    a: BaseFloatArray
    b: BaseFloatArray
    magnitude: BaseFloatArray | None
    flipped: bool | None  # None where the shapes do not show it


def apply_lora(base: Any, adapter: Any, *, scale: float = 1.0, config: Any = None) -> WeightMap:
    """The lazy map of the model that was trained: `base`, with a PEFT LoRA adapter folded in.

    `adapter` is a folder or a map, and `config` the content of its adapter_config.json, which a
    folder has and a map from one knows. `scale` multiplies its alpha. Tensors keep the names and
    dtypes of the base, which is dequantized first. An adapter on one end of a tied pair unties it.

    It snapshots what is not frozen, and reads no values. A kind of adapter that cannot be folded
    raises FormatError, and a tensor that has no place in the base raises ShapeError.
    """
    given, lora = as_weights(base), Adapter(adapter, config)
    result = with_adapter(given, lora, scale)
    warn_if_resized(given, result)
    return result


def warn_if_resized(base: WeightMap, result: WeightMap) -> None:
    if size := dict(result._origin.corrections[len(base._origin.corrections) :]).get("vocab_size"):
        warn(
            f"The adapter has resized the vocabulary to {size:,} tokens. Save the tokenizer that "
            "it was trained with beside the result, in place of the base's."
        )


def with_adapter(base: WeightMap, lora: Adapter, scale: float) -> WeightMap:
    if not isfinite(scale := float(scale)):
        raise ValueError(f"The scale of an adapter is a finite number, not {scale}.")
    weights = dequantized(base.snapshot())
    wanted = [*[f"{module}.weight" for module in lora.layers], *lora.tensors]
    wanted += [f"{module}.bias" for module, parts in lora.layers.items() if "B.bias" in parts]
    kinds = lora.config.get("task_type"), lora.config.get("auto_mapping")
    vocabulary = vocabulary_of(weights, wanted, kinds)
    before = {**weights, **{name: weights[tie] for name, tie in vocabulary.implied.items()}}
    place = _placed(lora, wanted, before)
    model = _replaced(lora, place, before, vocabulary, setting(weights, TIED) is True)
    if lost := [place[n] for n in lora.tensors if place[n] in weights._origin.adapted]:
        warn(f"{lora.label} replaces {listed(lost)}, and what an earlier one did there is lost.")
    entries = _resized(lora, model, vocabulary)
    apart = _copies(lora, place, vocabulary)
    layers = {m: _factors(lora, m, model[place[f"{m}.weight"]]) for m in lora.layers}
    flipped = _flipped(lora, layers, setting(weights, "model_type"))
    for module, (a, b, magnitude, _) in layers.items():
        name, factor = place[f"{module}.weight"], scale * lora.factor(module, a.shape[0])
        model[name] = folded(name, model[name], a, b, factor, flipped[module], magnitude)
        apart.add(name)
        if (bias := lora.layers[module].get("B.bias")) is not None:
            name = place[f"{module}.bias"]
            _check_shape(lora, name, bias, model[name])
            add = partial(_plus, name, factor)
            model[name] = blockwise(add, model[name], bias, dtype=model[name].dtype)
            apart.add(name)
    untied = _is_untied(lora, weights, vocabulary, apart)
    result = weights._derive(
        (n, x) for n, x in model.items() if untied or n in weights or n in apart
    )
    result._origin = result._origin._replace(adapted=weights._origin.adapted | apart)
    return corrected(result, entries | ({TIED: False} if untied else {}))


def _placed(lora: Adapter, wanted: list[str], base: dict[str, BaseFloatArray]) -> dict[str, str]:
    place = places(wanted, base)
    if homeless := [name for name in wanted if name not in place]:
        new_head = all(map(lora.trains_a_copy, homeless))
        raise ShapeError(
            f"{lora.label} changes {listed(homeless, 5)}, which the base does not have. "
            + (
                "If that is a new head, load the base in the class that was trained, such as "
                "AutoModelForSequenceClassification with its num_labels, and save that first."
                if new_head
                else f"Its names are such as {listed(base, 2)}. Check that it is the model that "
                "was trained, and rename() its tensors if its library renames them on loading."
            )
        )
    return place


def _replaced(
    lora: Adapter,
    place: dict[str, str],
    base: dict[str, BaseFloatArray],
    vocabulary: Vocabulary,
    said_to_be_tied: bool,
) -> dict[str, BaseFloatArray]:
    """The base with the adapter's whole tensors. One that is no copy stands for all its ties."""
    shared: dict[Hashable, BaseFloatArray] = {}
    grown: dict[str, BaseFloatArray] = {}
    own = {}
    for key, array in lora.tensors.items():
        name, old = place[key], base[place[key]]
        resizable = name in vocabulary.names and array.ndim == old.ndim
        if not resizable or array.shape[1:] != old.shape[1:]:
            _check_shape(lora, name, array, old)
        if array.dtype != old.dtype:
            _check_floating(lora, name, array, old)
            array = blockwise(partial(rounded, dtype=old.dtype, name=name), array, dtype=old.dtype)
        own[name] = array
        if not lora.trains_a_copy(key):
            shared[old._fa_source.identity()] = array
            if said_to_be_tied and array.shape != old.shape:  # a file may hold a tie as two copies
                grown |= {n: array for n in vocabulary.names if base[n].shape == old.shape}
    return {n: shared.get(x._fa_source.identity(), x) for n, x in base.items()} | grown | own


def _copies(lora: Adapter, place: dict[str, str], vocabulary: Vocabulary) -> set[str]:
    """The tensors that were trained as copies of their own, and so have left their ties."""
    copies = {place[name] for name in lora.tensors if lora.trains_a_copy(name)}
    ends = {place[name] for name in lora.tensors} & {*vocabulary.names}
    known = any("embed_tokens" in name for name in ends & copies)  # to PEFT, as an end of a tie
    if lora.config.get("ensure_weight_tying") and known and ends >= {*vocabulary.implied}:
        return copies - ends  # they are the one copy
    return copies


def _resized(
    lora: Adapter, model: dict[str, BaseFloatArray], vocabulary: Vocabulary
) -> dict[str, Any]:
    """The entry of the config, if the vocabulary has another size now."""
    names = [name for name in vocabulary.names if not name.endswith("final_logits_bias")]
    size = next((n for name in names if (n := model[name].shape[0]) != vocabulary.size), None)
    if size is None:
        return {}
    if behind := [name for name in names if model[name].shape[0] != size]:
        raise ShapeError(
            f"{lora.label} has a vocabulary of {size:,} tokens and the base of {vocabulary.size:,}"
            f", but it lacks {listed(behind)} in the new size. Resize the base as it was for "
            "training, and save that first."
        )
    for name in {*vocabulary.names} - {*names}:  # BART's, which is zeros and is never trained
        model[name] = blockwise(np.multiply, model[name][:, :1], np.zeros(size, model[name].dtype))
    return {"vocab_size": size}


def _is_untied(lora: Adapter, base: WeightMap, vocabulary: Vocabulary, apart: set[str]) -> bool:
    """Whether the tensors that went their own way are an end of what the config ties."""
    ends = [name for name in vocabulary.names if name in apart]
    if not ends or (len(vocabulary.names) < 2 and vocabulary.separable):
        return False
    tied = setting(base, TIED) is not False
    if not vocabulary.separable and (tied or any("lm_head" not in name for name in ends)):
        raise FormatError(
            f"{lora.label} cannot be folded: it changes {listed(ends)} apart from the other "
            "embeddings, and this model cannot be saved with them untied. PEFT can load it as it "
            "is."
        )
    return tied


def _factors(lora: Adapter, module: str, weight: BaseFloatArray) -> _Factors:
    parts = lora.layers[module]
    embedding = "embedding_A" in parts or "embedding_B" in parts
    needed = ["embedding_A", "embedding_B"] if embedding else ["A.weight", "B.weight"]
    needed += ["magnitude_vector"] if lora.config.get("use_dora") else []
    needed += ["B.bias"] if lora.config.get("lora_bias") and not embedding else []
    if odd := sorted({*needed} ^ {*parts}):
        raise FormatError(
            f"{lora.label} {'has' if odd[0] in parts else 'lacks'} "
            f"{quoted(f'{module}.lora_{odd[0]}')}, against what its config says. Save it again."
        )
    _check_floating(lora, module, weight, *parts.values())
    a, b, magnitude = parts[needed[0]], parts[needed[1]], parts.get("magnitude_vector")
    fits = []
    if a.ndim > 1 and b.ndim == a.ndim and b.shape[1] == a.shape[0] == prod(b.shape[1:]):
        shape = (b.shape[0], *a.shape[1:])
        fits = [False] * (shape == weight.shape and not embedding)
        fits += [True] * (shape[::-1] == weight.shape and a.ndim == 2)
    if not fits or (magnitude is not None and magnitude.size != b.shape[0]):
        raise ShapeError(
            f"{lora.label} has {', '.join(str(x.shape) for x in parts.values())} for "
            f"{quoted(module)}, whose weight has shape {weight.shape}. "
            + ("A grouped convolution cannot be folded. " if weight.ndim > 2 else "")
            + "Check that the base is the model that was trained."
        )
    return _Factors(a, b, magnitude, fits[0] if len(fits) == 1 else None)


def _flipped(lora: Adapter, layers: dict[str, _Factors], model_type: Any) -> dict[str, bool]:
    """Which weights are transposed. PEFT's one flag tells only of its last layer."""
    named = {module: module.rpartition(".")[2] in _CONV1D_LAYERS for module in layers}
    linear = [m for m, x in layers.items() if x.a.ndim == 2 and "A.weight" in lora.layers[m]]
    seen = [{layers[m].flipped for m in linear if named[m] == kind} - {None} for kind in (0, 1)]
    flag, mixed = bool(lora.config.get("fan_in_fan_out")), len({named[m] for m in linear}) > 1

    def decided(module: str) -> bool:
        kin = seen[named[module]]
        if model_type in _CONV1D_MODELS:
            return named[module]
        if len(kin) == 1:
            return True in kin
        if not kin and not flag and (model_type or not named[module]):
            return False
        if not kin and flag and (named[module] or not mixed):
            return True
        raise ShapeError(
            f"{quoted(module)} is square, and nothing shows whether it is a Linear or a Conv1D, "
            "whose weight is transposed. Load the base from its folder, with its config.json."
        )

    return {m: decided(m) if x.flipped is None else x.flipped for m, x in layers.items()}


def _check_shape(lora: Adapter, name: str, new: BaseFloatArray, old: BaseFloatArray) -> None:
    if new.shape != old.shape:
        raise ShapeError(
            f"{lora.label} has {quoted(name)} in shape {new.shape}, and the base in {old.shape}. "
            "Check that the base is the model that was trained."
        )


def _check_floating(lora: Adapter, name: str, *arrays: BaseFloatArray) -> None:
    for x in arrays:
        if not is_floating(x.dtype) or is_packed(x) or x.dtype.itemsize < 2:
            raise DTypeError(
                f"{lora.label} cannot be folded into {quoted(name)} in {x.dtype}, which would "
                "round its work away. Cast that to a floating-point type of 16 bits or more."
            )


def _plus(name: str, factor: float, bias: NDArray, update: NDArray) -> NDArray:
    return rounded(widened(bias) + factor * widened(update), bias.dtype, name)
