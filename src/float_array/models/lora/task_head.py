"""A base, fitted with the head that an adapter was trained with for another task."""

from collections import Counter

from float_array._runtime.messages import warn
from float_array.base.dtypes import as_dtype
from float_array.checkpoints.hf_filenames import CONFIG
from float_array.hf.config import with_config
from float_array.hf.heads import (
    POOLED_TYPES,
    POOLER,
    PRETRAINING_HEAD,
    TASK_HEAD,
    has_pooler,
    with_labels,
    with_task,
)
from float_array.hf.key_mapping import places
from float_array.hf.precision import values_by_dtype
from float_array.models.cast import cast_except
from float_array.models.lora.peft import Adapter
from float_array.weights.weight_map import WeightMap

_LABELS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def with_task_head(lora: Adapter, base: WeightMap, wanted: list[str]) -> WeightMap:
    """`base`, as transformers loads it into the trained class. `wanted` are the adapter's names."""
    head = {n: x for n, x in lora.tensors.items() if TASK_HEAD.match(n) and lora.trains_a_copy(n)}
    if all(name in base and base[name].shape == x.shape for name, x in head.items()):
        return base
    poolers = {n: x for n, x in lora.tensors.items() if POOLER.match(n) and lora.trains_a_copy(n)}
    head |= {} if any(map(POOLER.match, base)) else poolers
    body = [name for name in wanted if name not in head]
    found = places(body, base)
    prefixes = Counter(name.removesuffix(at) for name, at in found.items() if name.endswith(at))
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    drops_pooler = not has_pooler(lora.config, head)

    def is_unused(name: str) -> bool:
        is_head = PRETRAINING_HEAD.match(name) or TASK_HEAD.match(name)
        return bool(is_head or (drops_pooler and POOLER.match(name))) and name not in found.values()

    result = base._derive((name, x) for name, x in base.items() if not is_unused(name))
    # With a head, transformers looks for the rest under the prefix that the base was saved without.
    result = result.rename(lambda name: prefix + name)
    dtype = (values_by_dtype(base, {}).most_common(1) or [("float32", 0)])[0][0]
    result.update(cast_except(WeightMap(head), as_dtype(dtype), ()))
    if (config := base.description.read_config()) is None:
        return result
    if (
        not drops_pooler
        and config.get("model_type") in POOLED_TYPES
        and not any(map(POOLER.match, result))
    ):
        warn(
            f"{lora.label} was trained over a pooler that neither it nor the base has saved, so "
            'transformers will make a random one, as it does for PEFT. Train with "pooler" among '
            "the modules_to_save."
        )
    saved = lora.folder.json(CONFIG) if lora.folder else None
    config = {key: x for key, x in config.items() if key not in _LABELS}
    config |= {key: saved[key] for key in _LABELS if isinstance(saved, dict) and key in saved}
    return with_config(result, with_labels(with_task(config, lora.config), result))
