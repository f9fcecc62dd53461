"""A LoRA adapter, folded into its base."""

from collections.abc import Hashable
from functools import partial
from itertools import groupby
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import format_list, quoted, warn
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise, concatenate
from float_array.base.dtypes import NDArray, is_floating
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.formats.packed import is_packed
from float_array.hf.config import TIED, is_tied, setting, with_text_setting
from float_array.hf.consistency import has_same_values
from float_array.hf.embeddings import HEAD, Vocabulary, vocabulary_of
from float_array.hf.key_mapping import places
from float_array.hf.tokenizer import TOKENIZER_CONFIG, special_tokens, with_special_tokens
from float_array.kernels.checked_cast import checked_cast, widen
from float_array.models.lora.math import folded
from float_array.models.lora.peft import Adapter
from float_array.models.lora.task_head import with_task_head
from float_array.models.quant.dequantize import dequantized
from float_array.weights.name_patterns import listed_folded
from float_array.weights.weight_map import WeightMap, as_weights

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

    A classifier's head takes the place of the base's own head. The tokenizer and the generation
    config in the adapter's folder stay with the result, and `save` writes them.

    It snapshots what is not frozen. It reads no values, but may compare a stored head with the
    embedding. A kind of adapter that cannot be folded raises FormatError, and a tensor that has no
    place in the base raises ShapeError.
    """
    return with_adapter(as_weights(base), Adapter(adapter, config), scale)


def with_adapter(base: WeightMap, lora: Adapter, scale: float) -> WeightMap:
    if not isfinite(scale := float(scale)):
        raise ValueError(f"The scale of an adapter is a finite number, not {scale}.")
    wanted = [*[f"{module}.weight" for module in (*lora.layers, *lora.tokens)], *lora.tensors]
    wanted += [f"{module}.bias" for module, parts in lora.layers.items() if "B.bias" in parts]
    wanted = [*dict.fromkeys(wanted)]
    weights = with_task_head(lora, dequantized(base.snapshot()), wanted)
    kinds = lora.config.get("task_type"), lora.config.get("auto_mapping")
    vocabulary = vocabulary_of(weights, wanted, kinds)
    before = {**weights, **{name: weights[tie] for name, tie in vocabulary.implied.items()}}
    place = _placed(lora, wanted, before)
    before |= _stored_ties(lora, place, weights, vocabulary)
    model = _replaced(lora, place, before, vocabulary)
    if lost := [place[n] for n in lora.tensors if place[n] in weights.description.adapted]:
        warn(
            f"{lora.label} replaces {format_list(lost)}, and what an earlier one did there is lost."
        )
    size = _new_size(lora, model, vocabulary)
    apart = _copies(lora, place, vocabulary) | _train_tokens(lora, place, before, model)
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
    known, files = weights.description, lora.trained_files()
    lora.warn_of_unknown_options()
    if size and TOKENIZER_CONFIG not in {*files, *known.trained_files}:
        warn(
            f"The adapter has resized the vocabulary to {size:,} tokens. Save the tokenizer that "
            "it was trained with beside the result, in place of the base's."
        )
    if (config := known.read_config()) is not None:
        config = with_text_setting(config, "vocab_size", size) if size else config
        config = with_text_setting(config, TIED, False, everywhere=True) if untied else config
        config = with_special_tokens(config, special_tokens(files.get), generation=False)
    if TOKENIZER_CONFIG not in files:
        files = {**known.trained_files, **files}
    result.description = known._replace(
        config=config, adapted=known.adapted | apart, trained_files=files
    )
    return result


def _placed(lora: Adapter, wanted: list[str], base: dict[str, BaseFloatArray]) -> dict[str, str]:
    place = places(wanted, base)
    if homeless := [name for name in wanted if name not in place]:
        raise ShapeError(
            f"{lora.label} changes {listed_folded(homeless, 5)}, which the base does not have. "
            f"Its names are such as {format_list(base, 2)}. Check that it is the model that was "
            "trained, and rename() its tensors if its library renames them on loading."
        )
    return place


def _stored_ties(
    lora: Adapter, place: dict[str, str], base: WeightMap, vocabulary: Vocabulary
) -> dict[str, BaseFloatArray]:
    """A file may hold a tie as copies. This makes them one tensor, if the adapter needs it."""
    ends = [name for name in vocabulary.names if name in base and base[name].ndim == 2]
    changed = {place[name] for name in (*lora.tensors, *(f"{x}.weight" for x in lora.tokens))}
    if base.description.read_config() is None or is_tied(base) is False:
        return {}
    if not changed & {*ends} or ({*ends} <= changed and not lora.tokens):
        return {}
    return {name: base[ends[0]] for name in ends[1:] if has_same_values(base[name], base[ends[0]])}


def _train_tokens(
    lora: Adapter,
    place: dict[str, str],
    base: dict[str, BaseFloatArray],
    model: dict[str, BaseFloatArray],
) -> set[str]:
    """Put the trained rows into `model`. Returns the tensors that have left their ties by that.

    PEFT gives an embedding's rows to its tied head too, unless the head lists other rows.
    """
    modules = {place[f"{module}.weight"]: module for module in lora.tokens}
    apart: set[str] = set()
    for name, module in modules.items():
        indices, tie = lora.token_indices(module), base[name]._fa_source.identity()
        tied = [other for other, array in base.items() if array._fa_source.identity() == tie]
        ends = [other for other in tied if other in modules]
        is_shared = any(not HEAD.search(end) for end in ends) and all(
            lora.token_indices(modules[end]) == indices for end in ends
        )
        new = _with_rows(lora, name, model[name], indices, lora.tokens[module])
        model.update(dict.fromkeys(tied if is_shared else [name], new))
        apart.update(() if is_shared else [name])
    return apart


def _with_rows(
    lora: Adapter, name: str, weight: BaseFloatArray, indices: list[int], rows: BaseFloatArray
) -> BaseFloatArray:
    if rows.shape[1:] != weight.shape[1:] or not all(0 <= i < weight.shape[0] for i in indices):
        raise ShapeError(
            f"{lora.label} has rows of shape {rows.shape}, up to token {max(indices):,}, for "
            f"{quoted(name)}, whose shape is {weight.shape}. Resize the base as it was trained."
        )
    rows, parts, done = _in_dtype(lora, name, rows, weight), [], 0
    in_order = sorted({index: row for row, index in enumerate(indices)}.items())
    for _, group in groupby(enumerate(in_order), lambda x: (x[1][0] - x[0], x[1][1] - x[0])):
        (index, row), *more = [pair for _, pair in group]
        parts += [weight[done:index], rows[row : row + 1 + len(more)]]
        done = index + 1 + len(more)
    return concatenate([*parts, weight[done:]])


def _in_dtype(lora: Adapter, name: str, new: BaseFloatArray, old: BaseFloatArray) -> BaseFloatArray:
    if new.dtype == old.dtype:
        return new
    _check_floating(lora, name, new, old)
    return blockwise(partial(checked_cast, dtype=old.dtype, name=name), new, dtype=old.dtype)


def _replaced(
    lora: Adapter,
    place: dict[str, str],
    base: dict[str, BaseFloatArray],
    vocabulary: Vocabulary,
) -> dict[str, BaseFloatArray]:
    """The base with the adapter's whole tensors. One that is no copy stands for all its ties."""
    shared: dict[Hashable, BaseFloatArray] = {}
    own = {}
    for key, array in lora.tensors.items():
        name, old = place[key], base[place[key]]
        resizable = name in vocabulary.names and array.ndim == old.ndim
        if not resizable or array.shape[1:] != old.shape[1:]:
            _check_shape(lora, name, array, old)
        own[name] = array = _in_dtype(lora, name, array, old)
        if not lora.trains_a_copy(key):
            shared[old._fa_source.identity()] = array
    return {n: shared.get(x._fa_source.identity(), x) for n, x in base.items()} | own


def _copies(lora: Adapter, place: dict[str, str], vocabulary: Vocabulary) -> set[str]:
    """The tensors that were trained as copies of their own, and so have left their ties."""
    copies = {place[name] for name in lora.tensors if lora.trains_a_copy(name)}
    ends = {place[name] for name in lora.tensors} & {*vocabulary.names}
    known = any("embed_tokens" in name for name in ends & copies)  # to PEFT, as an end of a tie
    if lora.config.get("ensure_weight_tying") and known and ends >= {*vocabulary.implied}:
        return copies - ends  # they are the one copy
    return copies


def _new_size(
    lora: Adapter, model: dict[str, BaseFloatArray], vocabulary: Vocabulary
) -> int | None:
    """Of the vocabulary, if that has changed."""
    names = [name for name in vocabulary.names if not name.endswith("final_logits_bias")]
    size = next((n for name in names if (n := model[name].shape[0]) != vocabulary.size), None)
    if size is None:
        return None
    if behind := [name for name in names if model[name].shape[0] != size]:
        raise ShapeError(
            f"{lora.label} has a vocabulary of {size:,} tokens and the base of {vocabulary.size:,}"
            f", but it lacks {format_list(behind)} in the new size. Resize the base as it was for "
            "training, and save that first."
        )
    for name in {*vocabulary.names} - {*names}:  # BART's, which is zeros and is never trained
        model[name] = blockwise(np.multiply, model[name][:, :1], np.zeros(size, model[name].dtype))
    return size


def _is_untied(lora: Adapter, base: WeightMap, vocabulary: Vocabulary, apart: set[str]) -> bool:
    """Whether the tensors that went their own way are an end of what the config ties."""
    ends = [name for name in vocabulary.names if name in apart]
    if not ends or (len(vocabulary.names) < 2 and vocabulary.separable):
        return False
    tied = is_tied(base) is not False
    if not vocabulary.separable and (tied or any("lm_head" not in name for name in ends)):
        raise FormatError(
            f"{lora.label} cannot be folded: it changes {format_list(ends)} apart from the other "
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
    return checked_cast(widen(bias) + factor * widen(update), bias.dtype, name)
