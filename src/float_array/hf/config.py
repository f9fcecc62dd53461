"""Reading and changing a model's config.json. A config is never changed in place."""

from collections.abc import Iterator, Mapping
from typing import Any

from float_array.base.dtypes import DType, as_dtype
from float_array.weights.weight_map import WeightMap

Config = dict[str, Any]
Path = tuple[str, ...]  # the keys that lead to a section

TIED = "tie_word_embeddings"
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers renamed it, and reads both

# What a model can be built in. With float8 weights, the config's dtype is the one to compute in.
MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")

# Where a config of several parts has its language model.
TEXT_PARTS = ("text_config", "llm_config", "language_config")

# Entries that say how a model was saved, not what it is.
_INCIDENTAL = {
    *DTYPE_KEYS,
    *("_name_or_path", "transformers_version", "_diffusers_version", "__version__"),
}


def text_paths(config: Config) -> list[Path]:
    """The sections that describe the language model: its own, if it has one, and then the top."""
    return [*((key,) for key in TEXT_PARTS if isinstance(config.get(key), dict)), ()]


def section_at(config: Config, path: Path) -> Config:
    return section_at(config[path[0]], path[1:]) if path else config


def sections(config: Config, path: Path = ()) -> Iterator[tuple[Path, Config]]:
    """The config itself, and that of each part of the model."""
    yield path, config
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            yield from sections(value, (*path, key))


def text_setting(config: Any, key: str) -> Any:
    """An entry for the language model, or None."""
    parts = [section_at(config, x) for x in text_paths(config)] if isinstance(config, dict) else []
    return next((part[key] for part in parts if key in part), None)


def setting(weights: WeightMap, key: str) -> Any:
    return text_setting(weights.description.read_config(), key)


def tie_in(config: Any) -> bool | None:
    """Whether the head is the embedding, if it says. Of a model of parts, either place may."""
    parts = [section_at(config, x) for x in text_paths(config)] if isinstance(config, dict) else []
    return max((bool(part[TIED]) for part in parts if part.get(TIED) is not None), default=None)


def is_tied(weights: WeightMap) -> bool | None:
    return tie_in(weights.description.read_config())


def model_dtype(weights: WeightMap) -> DType:
    """What the config says that the model computes in; or else bfloat16."""
    named = [name for key in DTYPE_KEYS if (name := setting(weights, key)) in MODEL_DTYPES]
    return as_dtype(named[0] if named else "bfloat16")


def updated(config: Config, path: Path, entries: Mapping[str, Any]) -> Config:
    """With `entries` in the section at `path`. None removes one."""
    if path:
        return config | {path[0]: updated(config[path[0]], path[1:], entries)}
    merged = config | dict(entries)
    return {key: x for key, x in merged.items() if x is not None or key not in entries}


def with_text_setting(config: Config, key: str, value: Any, everywhere: bool = False) -> Config:
    """With an entry for the language model, in each section that has it, or else in its own."""
    paths = text_paths(config)
    having = [path for path in paths if everywhere or key in section_at(config, path)]
    for path in having or paths[:1]:
        config = updated(config, path, {key: value})
    return config


def with_entries(config: Config, entries: Mapping[str, Any]) -> Config:
    """With a user's entries. A key such as "text_config.vocab_size" leads into a section."""
    for key, value in entries.items():
        head, dot, rest = key.partition(".")
        section = config.get(head)
        if dot and key not in config and (isinstance(section, dict) or value is not None):
            section = section if isinstance(section, dict) else {}
            config = config | {head: with_entries(section, {rest: value})}
        else:
            config = updated(config, (), {key: value})
    return config


def with_changes(config: Config, old: Config, new: Config) -> Config:
    """`config`, changed as `old` was to give `new`."""
    result = {key: x for key, x in config.items() if key in new or key not in old}
    for key, value in new.items():
        if key not in old or old[key] != value:
            versions: list[Any] = [config.get(key), old.get(key), value]
            nested = key.endswith("_config") and all(isinstance(x, dict) for x in versions)
            result[key] = with_changes(*versions) if nested else value
    return result


def with_config(weights: WeightMap, config: Any) -> WeightMap:
    """The same arrays, with another config."""
    result = weights.copy()
    result.description = weights.description._replace(config=config)
    return result


def differing_keys(a: Any, b: Any) -> list[str]:
    """The entries in which two configs describe different models."""
    if not isinstance(a, dict) or not isinstance(b, dict):
        return []
    keys = [key for key in a | b if key not in _INCIDENTAL]
    return [key for key in keys if _comparable(key, a) != _comparable(key, b)]


def _comparable(key: str, config: Config) -> Any:
    value = config.get(key)
    # PEFT writes this set in any order.
    return sorted(map(str, value)) if key == "target_modules" and isinstance(value, list) else value
