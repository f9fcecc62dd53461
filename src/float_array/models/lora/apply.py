"""`apply_lora`, which merges a LoRA adapter into its base model.

This module decides which tensors change, and how that affects ties, the vocabulary and the config.
`peft.py` reads the adapter, `experts.py` finds the targets of its `target_parameters`, and
`math.py` computes each new weight.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from functools import partial
from itertools import groupby
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from float_array._runtime.messages import format_list, quoted, warn
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.creation import blockwise, concatenate
from float_array.base.dtypes import NDArray, as_dtype, is_floating
from float_array.checkpoints.filenames import CONFIG
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.formats.packed import is_packed
from float_array.hf import heads
from float_array.hf.config import TIED, is_tied, model_setting, with_config, with_text_setting
from float_array.hf.consistency import has_same_values
from float_array.hf.conv1d import CONV1D_LAYERS, CONV1D_MODELS
from float_array.hf.embeddings import HEAD, find_vocabulary
from float_array.hf.families import family_of
from float_array.hf.heads import POOLER, PRETRAINING_HEAD, TASK_HEAD
from float_array.hf.key_mapping import match_names
from float_array.hf.precision import values_by_dtype
from float_array.hf.tokenizer import TOKENIZER_CONFIG, special_tokens, with_special_tokens
from float_array.kernels.casts import checked_cast, widen
from float_array.models.cast import cast_except
from float_array.models.lora.experts import ExpertLayout, Parameter, find_parameters
from float_array.models.lora.math import GroupCache, merged_experts, merged_weight
from float_array.models.lora.peft import Adapter
from float_array.models.quant.dequantize import dequantize_if_needed
from float_array.weights.name_patterns import format_names
from float_array.weights.weight_map import WeightMap, as_weights

_LABEL_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


class _Factors(NamedTuple):
    """The tensors of one LoRA layer: its two low-rank matrices, and DoRA's magnitude vector."""

    a: BaseFloatArray
    b: BaseFloatArray
    magnitude: BaseFloatArray | None
    transposed: bool | None  # whether the weight is stored as (in, out); None if it is square


def apply_lora(base: Any, adapter: Any, *, scale: float = 1.0, config: Any = None) -> WeightMap:
    """Return a lazy weight map of `base` with a PEFT LoRA adapter merged into it.

    The tensors keep the names and dtypes of the base model, which is dequantized first if it is
    quantized. Its experts stay separate or fused, as they are stored. If the adapter changes only
    one of two tied weights, they are untied. A classifier head in the adapter replaces the base
    model's head. The tokenizer and generation config in the adapter's folder are attached to the
    result, and `save` writes them.

    The call takes a snapshot of any tensor that is not frozen, which copies that tensor. The merged
    weights are computed each time they are read. The call blocks to open an adapter's folder, and
    may read a stored output head to compare it with the embedding.

    Args:
        base: The base model, as a weight map or a nested tree of arrays.
        adapter: The path or URL of a folder that PEFT saved, or a weight map of the adapter.
        scale: A factor by which the adapter's alpha is multiplied.
        config: The content of adapter_config.json, as a dict. It is needed only if the adapter does
            not come from a folder that has that file.

    Returns:
        A new `WeightMap`.

    Raises:
        FormatError: The adapter is incomplete, has no config, or is of a kind that cannot be
            merged.
        ShapeError: A tensor of the adapter has no matching name or shape in the base model.
        DTypeError: A tensor to be changed is not floating-point with at least 16 bits.
        ValueError: `scale` is not finite.
    """
    return with_adapter(as_weights(base), Adapter(adapter, config), scale)


def with_adapter(base: WeightMap, lora: Adapter, scale: float) -> WeightMap:
    """Return a lazy weight map of `base` with the LoRA adapter `lora` merged into it.

    This does the work of `apply_lora`, for an adapter that has already been opened.
    """
    if not isfinite(scale := float(scale)):
        raise ValueError(f"The scale of an adapter must be finite, not {scale}.")
    layout = ExpertLayout(lora, dequantize_if_needed(base.snapshot()))
    parameters = find_parameters(lora, layout.weights)
    modules = [module for module in (*lora.layers, *lora.tokens) if module not in parameters]
    wanted = [*[f"{module}.weight" for module in modules], *lora.tensors]
    wanted += [parameter.name for parameter in parameters.values()]
    wanted += [f"{module}.bias" for module, parts in lora.layers.items() if "B.bias" in parts]
    wanted = [*dict.fromkeys(wanted)]
    weights = _with_task_head(lora, layout.weights, wanted)
    model = _AdaptedModel(lora, weights, wanted)
    model.replace_tensors()
    new_size = model.resize_vocabulary()
    model.replace_token_rows()
    model.add_updates(scale, skip=parameters)
    model.add_parameter_updates(scale, parameters)
    untied = model.is_untied()
    result = weights._derive(
        (n, x) for n, x in model.tensors.items() if untied or n in weights or n in model.separate
    )
    description, files = weights.description, lora.trained_files()
    lora.warn_of_unknown_options()
    if new_size and TOKENIZER_CONFIG not in {*files, *description.trained_files}:
        warn(
            f"The adapter has resized the vocabulary to {new_size:,} tokens. Save the tokenizer "
            "that it was trained with next to the result, instead of the base model's."
        )
    if (config := description.read_config()) is not None:
        config = with_text_setting(config, "vocab_size", new_size) if new_size else config
        config = with_text_setting(config, TIED, False, everywhere=True) if untied else config
        config = with_special_tokens(config, special_tokens(files.get), generation=False)
    if TOKENIZER_CONFIG not in files:
        files = {**description.trained_files, **files}
    result.description = description._replace(
        config=config, adapted=description.adapted | model.separate, trained_files=files
    )
    return layout.restore(result)


class _AdaptedModel:
    """A model's tensors while an adapter is merged into them, one step per method.

    Attributes:
        base_name: The base model's name for each tensor name that the adapter uses.
        original: The base model's tensors, including tied weights that it does not store.
        tensors: The result so far.
        separate: The names of the tensors that the adapter changed independently of their ties.
    """

    def __init__(self, lora: Adapter, base: WeightMap, wanted: list[str]) -> None:
        self.lora, self.base = lora, base
        class_hints = lora.config.get("task_type"), lora.config.get("auto_mapping")
        self.vocabulary = find_vocabulary(base, wanted, class_hints)
        self.original = {**base, **{n: base[tie] for n, tie in self.vocabulary.implied.items()}}
        family = family_of(base.description.read_config())
        self.base_name = match_names(wanted, self.original, family).names
        if missing := [name for name in wanted if name not in self.base_name]:
            raise ShapeError(
                f"{lora.label} changes {format_names(missing, 5)}, which the base does not have. "
                f"The base has names like {format_list(self.original, 2)}. Check that it is the "
                "model that was trained, and rename() its tensors if its library renames them."
            )
        self.original |= self._tied_copies()
        self.tensors: dict[str, BaseFloatArray] = {}
        self.separate = self._trained_copies()

    def _tied_copies(self) -> dict[str, BaseFloatArray]:
        """Find tied embeddings and heads that the base model stores as separate, equal tensors.

        Returns the first tensor under each other name, so that a change to one reaches them all.
        The result is empty unless the LoRA adapter replaces only some of them, or trains single
        tokens.
        """
        lora, base = self.lora, self.base
        if base.description.read_config() is None or is_tied(base) is False:
            return {}
        names = [name for name in self.vocabulary.names if name in base and base[name].ndim == 2]
        replaced = [*lora.tensors, *(f"{module}.weight" for module in lora.tokens)]
        changed = {self.base_name[name] for name in replaced}
        if not changed & {*names} or ({*names} <= changed and not lora.tokens):
            return {}
        first = base[names[0]]
        return {name: first for name in names[1:] if has_same_values(base[name], first)}

    def _trained_copies(self) -> set[str]:
        """Return the names of the tensors that PEFT copied before training (`modules_to_save`).

        Such a tensor is no longer tied to any other.
        """
        lora, vocabulary = self.lora, self.vocabulary
        copies = {self.base_name[name] for name in lora.tensors if lora.trains_a_copy(name)}
        embeddings = {self.base_name[name] for name in lora.tensors} & {*vocabulary.names}
        # With ensure_weight_tying, PEFT trains one shared copy, but recognizes only this name.
        is_shared = any("embed_tokens" in name for name in embeddings & copies)
        if is_shared and lora.config.get("ensure_weight_tying"):
            return copies - embeddings if embeddings >= {*vocabulary.implied} else copies
        return copies

    def replace_tensors(self) -> None:
        """Replace base tensors with those that the adapter stores in full, such as trained biases.

        Weights that are tied to a replaced tensor are replaced too, unless PEFT trained an untied
        copy.
        """
        lora, replaced = self.lora, {}
        shared: dict[Hashable, BaseFloatArray] = {}
        for key, array in lora.tensors.items():
            old = self.original[name := self.base_name[key]]
            resizable = name in self.vocabulary.names and array.ndim == old.ndim
            if not resizable or array.shape[1:] != old.shape[1:]:
                _check_shape(lora, name, array, old)
            replaced[name] = _in_dtype(lora, name, array, old)
            if not lora.trains_a_copy(key):
                shared[old._fa_source.identity()] = replaced[name]
        self.tensors = {n: shared.get(x._fa_source.identity(), x) for n, x in self.original.items()}
        self.tensors |= replaced
        if lost := [name for name in replaced if name in self.base.description.adapted]:
            warn(f"{lora.label} replaces {format_list(lost)}, undoing an earlier adapter there.")

    def resize_vocabulary(self) -> int | None:
        """Check that all tensors agree on the vocabulary size, and return it if it has changed."""
        vocabulary, tensors = self.vocabulary, self.tensors
        names = [name for name in vocabulary.names if not name.endswith("final_logits_bias")]
        size = next((n for name in names if (n := tensors[name].shape[0]) != vocabulary.size), None)
        if size is None:
            return None
        if not_resized := [name for name in names if tensors[name].shape[0] != size]:
            raise ShapeError(
                f"{self.lora.label} has a vocabulary of {size:,} tokens and the base of "
                f"{vocabulary.size:,}, but it lacks {format_list(not_resized)} in the new size. "
                "Resize the base as it was for training, and save that first."
            )
        for name in {*vocabulary.names} - {*names}:  # BART's final_logits_bias is always zero
            bias = tensors[name]
            tensors[name] = blockwise(np.multiply, bias[:, :1], np.zeros(size, bias.dtype))
        return size

    def replace_token_rows(self) -> None:
        """Apply the embedding rows that PEFT trained through `trainable_token_indices`.

        As in PEFT, a tied head gets the embedding's new rows too, unless it lists other tokens.
        """
        lora, original = self.lora, self.original
        modules = {self.base_name[f"{module}.weight"]: module for module in lora.tokens}
        for name, module in modules.items():
            indices, tie = lora.token_indices(module), original[name]._fa_source.identity()
            tied = [other for other, x in original.items() if x._fa_source.identity() == tie]
            trained = [other for other in tied if other in modules]
            is_shared = any(not HEAD.search(other) for other in trained) and all(
                lora.token_indices(modules[other]) == indices for other in trained
            )
            new = _with_rows(lora, name, self.tensors[name], indices, lora.tokens[module])
            self.tensors.update(dict.fromkeys(tied if is_shared else [name], new))
            self.separate.update(() if is_shared else [name])

    def add_updates(self, scale: float, skip: Collection[str]) -> None:
        """Update the weight of each layer that is not in `skip`, and its bias if LoRA has one."""
        lora, tensors, base_name = self.lora, self.tensors, self.base_name
        modules = [module for module in lora.layers if module not in skip]
        layers = {m: _factors(lora, m, tensors[base_name[f"{m}.weight"]]) for m in modules}
        transposed = _find_transposed(lora, layers, model_setting(self.base, "model_type"))
        for module, (a, b, magnitude, _) in layers.items():
            name, scaling = base_name[f"{module}.weight"], scale * lora.scaling(module, a.shape[0])
            parent, _, leaf = module.rpartition(".")
            is_attention = base_name.get(f"{parent}.weight", "").endswith(".in_proj_weight")
            if leaf == "out_proj" and is_attention and lora.doubles_attention_output():
                scaling *= 2
            weight, is_transposed = tensors[name], transposed[module]
            tensors[name] = merged_weight(name, weight, a, b, scaling, is_transposed, magnitude)
            self.separate.add(name)
            if (bias := lora.layers[module].get("B.bias")) is not None:
                old = tensors[name := base_name[f"{module}.bias"]]
                _check_shape(lora, name, bias, old)
                add = partial(_add_bias, name, scaling)
                tensors[name] = blockwise(add, old, bias, dtype=old.dtype)
                self.separate.add(name)

    def add_parameter_updates(self, scale: float, parameters: dict[str, Parameter]) -> None:
        """Add the updates of `target_parameters`, such as fused experts and their routers."""
        lora, cache = self.lora, GroupCache()
        for target, a, b, transposed in parameters.values():
            weight = self.tensors[name := self.base_name[target]]
            _check_floating(lora, target, weight, a, b)
            scaling = scale * lora.scaling(target, a.shape[0] // prod(weight.shape[:-2]))
            if weight.ndim == 2:
                self.tensors[name] = merged_weight(name, weight, a, b, scaling, False, None)
            else:
                self.tensors[name] = merged_experts(name, weight, a, b, scaling, transposed, cache)
            self.separate.add(name)

    def is_untied(self) -> bool:
        """Return whether the adapter has untied an embedding and a head that the config ties."""
        vocabulary = self.vocabulary
        changed = [name for name in vocabulary.names if name in self.separate]
        if not changed or (len(vocabulary.names) < 2 and vocabulary.separable):
            return False
        tied = is_tied(self.base) is not False
        if not vocabulary.separable and (tied or any("lm_head" not in name for name in changed)):
            raise self.lora.refusal(
                f"it changes {format_list(changed)} but not the other embeddings, and this model "
                "cannot be saved with them untied"
            )
        return tied


def _with_rows(
    lora: Adapter, name: str, weight: BaseFloatArray, indices: list[int], rows: BaseFloatArray
) -> BaseFloatArray:
    """Return a lazy copy of `weight` in which row `indices[i]` is replaced with `rows[i]`."""
    if rows.shape[1:] != weight.shape[1:] or not all(0 <= i < weight.shape[0] for i in indices):
        raise ShapeError(
            f"{lora.label} has rows of shape {rows.shape}, up to token {max(indices):,}, for "
            f"{quoted(name)}, whose shape is {weight.shape}. Resize the base as it was trained."
        )
    rows, parts, done = _in_dtype(lora, name, rows, weight), [], 0
    in_order = sorted({index: row for row, index in enumerate(indices)}.items())
    # Copy each run of consecutive tokens with consecutive rows as one slice.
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


def _factors(lora: Adapter, module: str, weight: BaseFloatArray) -> _Factors:
    """Return a module's LoRA tensors, after checking them against the config and the weight."""
    parts = lora.layers[module]
    embedding = "embedding_A" in parts or "embedding_B" in parts
    needed = ["embedding_A", "embedding_B"] if embedding else ["A.weight", "B.weight"]
    needed += ["magnitude_vector"] if lora.config.get("use_dora") else []
    needed += ["B.bias"] if lora.config.get("lora_bias") and not embedding else []
    if wrong := sorted({*needed} ^ {*parts}):
        raise FormatError(
            f"{lora.label} {'has' if wrong[0] in parts else 'lacks'} "
            f"{quoted(f'{module}.lora_{wrong[0]}')}, which contradicts its config. Save it again."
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
            + ("A grouped convolution cannot be merged. " if weight.ndim > 2 else "")
            + "Check that the base is the model that was trained."
        )
    return _Factors(a, b, magnitude, fits[0] if len(fits) == 1 else None)


def _find_transposed(
    lora: Adapter, layers: dict[str, _Factors], model_type: Any
) -> dict[str, bool]:
    """Return for each module whether its weight is stored transposed, as in a Conv1D.

    The shape decides this unless the weight is square. PEFT's `fan_in_fan_out` flag is only a hint,
    because it describes just the last layer that PEFT wrapped.
    """
    is_conv1d = {module: module.rpartition(".")[2] in CONV1D_LAYERS for module in layers}
    linear = [m for m, x in layers.items() if x.a.ndim == 2 and "A.weight" in lora.layers[m]]
    layouts = [
        {layers[m].transposed for m in linear if is_conv1d[m] == kind} - {None} for kind in (0, 1)
    ]
    flag, mixed = bool(lora.config.get("fan_in_fan_out")), len({is_conv1d[m] for m in linear}) > 1

    def infer(module: str) -> bool:
        siblings = layouts[is_conv1d[module]]
        if model_type in CONV1D_MODELS:
            return is_conv1d[module]
        if len(siblings) == 1:
            return True in siblings
        if not siblings and not flag and (model_type or not is_conv1d[module]):
            return False
        if not siblings and flag and (is_conv1d[module] or not mixed):
            return True
        raise ShapeError(
            f"{quoted(module)} is square, and nothing shows whether it is a Linear or a Conv1D, "
            "whose weight is transposed. Load the base from its folder, with its config.json."
        )

    return {m: infer(m) if x.transposed is None else x.transposed for m, x in layers.items()}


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
                f"{lora.label} cannot be merged into {quoted(name)} in {x.dtype}, which would "
                "round the update away. Cast it to a floating-point type of 16 bits or more."
            )


def _add_bias(name: str, scaling: float, bias: NDArray, update: NDArray) -> NDArray:
    return checked_cast(widen(bias) + scaling * widen(update), bias.dtype, name)


def _with_task_head(lora: Adapter, base: WeightMap, wanted: list[str]) -> WeightMap:
    """Return `base` with the task head that the adapter was trained with, such as a classifier.

    The result has the tensors and config that transformers would use for the trained class.
    `wanted` lists the tensor names that the adapter changes.
    """
    head = {n: x for n, x in lora.tensors.items() if TASK_HEAD.match(n) and lora.trains_a_copy(n)}
    if all(name in base and base[name].shape == x.shape for name, x in head.items()):
        return base
    poolers = {n: x for n, x in lora.tensors.items() if POOLER.match(n) and lora.trains_a_copy(n)}
    head |= {} if any(map(POOLER.match, base)) else poolers
    body = [name for name in wanted if name not in head]
    found = match_names(body, base, family_of(base.description.read_config())).names
    prefixes = Counter(name.removesuffix(x) for name, x in found.items() if name.endswith(x))
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    drops_pooler = not heads.has_pooler(lora.config, head)

    def is_unused(name: str) -> bool:
        is_head = PRETRAINING_HEAD.match(name) or TASK_HEAD.match(name)
        return bool(is_head or (drops_pooler and POOLER.match(name))) and name not in found.values()

    result = base._derive((name, x) for name, x in base.items() if not is_unused(name))
    # Once a model has a head, transformers expects the other tensors under a prefix, such as
    # "bert.". The base model may have been saved without that prefix.
    result = result.rename(lambda name: prefix + name)
    dtype = (values_by_dtype(base, {}).most_common(1) or [("float32", 0)])[0][0]
    result.update(cast_except(WeightMap(head), as_dtype(dtype), ()))
    if (config := base.description.read_config()) is None:
        return result
    needs_pooler = not drops_pooler and config.get("model_type") in heads.POOLED_TYPES
    if needs_pooler and not any(map(POOLER.match, result)):
        warn(
            f"{lora.label} was trained with a pooler that neither it nor the base model stores, so "
            'transformers will make a random one, as it does for PEFT. Train with "pooler" among '
            "the modules_to_save."
        )
    saved = lora.folder.json(CONFIG) if lora.folder else None
    config = {key: x for key, x in config.items() if key not in _LABEL_KEYS}
    config |= {key: saved[key] for key in _LABEL_KEYS if isinstance(saved, dict) and key in saved}
    return with_config(result, heads.with_labels(heads.with_task(config, lora.config), result))
