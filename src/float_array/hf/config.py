"""Helpers that read a model's config.json and make edited copies of it.

A config is a dict, and a section is a dict nested in it, such as "text_config". Weight maps share
their configs, so no function changes a config in place.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from float_array.base.dtypes import DType, as_dtype
from float_array.weights.weight_map import WeightMap

Config = dict[str, Any]
Path = tuple[str, ...]  # the keys that lead to a section

TIED = "tie_word_embeddings"
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers renamed the key, and reads both names

# The dtypes that transformers can build a model in. A float8 model's config names one of these, as
# its compute dtype.
MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")

# The sections in which a multimodal model's config describes its language model.
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")

# Entries that record how a model was saved. They do not affect its architecture.
_BOOKKEEPING_KEYS = ("_name_or_path", "transformers_version", "_diffusers_version", "__version__")


def text_paths(config: Config) -> list[Path]:
    """Return the key paths, such as ("text_config",), that lead to a language model's settings.

    The empty path, which stands for the top level of the config, comes last.
    """
    return [*((key,) for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)), ()]


def section_at(config: Config, path: Path) -> Config:
    return section_at(config[path[0]], path[1:]) if path else config


def _text_sections(config: Any) -> list[Config]:
    return [section_at(config, x) for x in text_paths(config)] if isinstance(config, dict) else []


def sections(config: Config, path: Path = ()) -> Iterator[tuple[Path, Config]]:
    """Yield a model's config and each dict nested in it, each after the keys that lead to it.

    The quantization config is skipped, because it does not describe a part of the model.
    """
    yield path, config
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            yield from sections(value, (*path, key))


def text_setting(config: Any, key: str) -> Any:
    """Return the value of `key` in a model's config, or None if the key is not set.

    In a multimodal model, the language model's section, such as "text_config", is searched first.
    """
    return next((section[key] for section in _text_sections(config) if key in section), None)


def model_setting(weights: WeightMap, key: str) -> Any:
    """Return the value of `key` in the config.json of a weight map, or None if it is not set.

    In a multimodal model, the language model's section, such as "text_config", is searched first.
    """
    return text_setting(weights.description.read_config(), key)


def ties_head(config: Any) -> bool | None:
    """Return whether a config ties the output head to the embedding, or None if it does not say.

    A multimodal config may set the flag at its top level or in its text section. Either counts.
    """
    flags = [section.get(TIED) for section in _text_sections(config)]
    return max((bool(flag) for flag in flags if flag is not None), default=None)


def is_tied(weights: WeightMap) -> bool | None:
    """Return whether a weight map's config ties the head to the embedding, or None if unset."""
    return ties_head(weights.description.read_config())


def model_dtype(weights: WeightMap) -> DType:
    """Return the compute dtype that a weight map's config names, or bfloat16 if it names none."""
    named = [name for key in DTYPE_KEYS if (name := model_setting(weights, key)) in MODEL_DTYPES]
    return as_dtype(named[0] if named else "bfloat16")


def with_section_entries(config: Config, path: Path, entries: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with `entries` set in the section at `path`.

    An entry whose value is None is removed.
    """
    if path:
        return config | {path[0]: with_section_entries(config[path[0]], path[1:], entries)}
    merged = config | dict(entries)
    return {key: x for key, x in merged.items() if x is not None or key not in entries}


def with_text_setting(config: Config, key: str, value: Any, everywhere: bool = False) -> Config:
    """Return a copy of a model's config in which `key` is set to `value` for the language model.

    The key is updated wherever it already is: at the top level, or in a section such as
    "text_config". A new key goes into that section if there is one. With `everywhere`, the key is
    set in all those places.
    """
    paths = text_paths(config)
    with_key = [path for path in paths if everywhere or key in section_at(config, path)]
    for path in with_key or paths[:1]:
        config = with_section_entries(config, path, {key: value})
    return config


def with_entries(config: Config, entries: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with the entries that a user has given.

    A dotted key, such as "text_config.vocab_size", names an entry of a nested section. The value
    None removes an entry.
    """
    for key, value in entries.items():
        head, dot, rest = key.partition(".")
        section = config.get(head)
        if dot and key not in config and (isinstance(section, dict) or value is not None):
            section = section if isinstance(section, dict) else {}
            config = config | {head: with_entries(section, {rest: value})}
        else:
            config = with_section_entries(config, (), {key: value})
    return config


def with_changes(config: Config, old: Config, new: Config) -> Config:
    """Return a copy of `config` with the same edits that turned the config `old` into `new`."""
    result = {key: x for key, x in config.items() if key in new or key not in old}
    for key, value in new.items():
        if key not in old or old[key] != value:
            versions: list[Any] = [config.get(key), old.get(key), value]
            nested = key.endswith("_config") and all(isinstance(x, dict) for x in versions)
            result[key] = with_changes(*versions) if nested else value
    return result


def with_config(weights: WeightMap, config: Any) -> WeightMap:
    """Return a weight map that has the same arrays as `weights`, and the given config."""
    result = weights.copy()
    result.description = weights.description._replace(config=config)
    return result


def differing_keys(a: Any, b: Any) -> list[str]:
    """Return the keys in which two configs differ, ignoring dtypes, paths and library versions."""
    if not isinstance(a, dict) or not isinstance(b, dict):
        return []
    keys = [key for key in a | b if key not in DTYPE_KEYS + _BOOKKEEPING_KEYS]
    return [key for key in keys if _comparable(key, a) != _comparable(key, b)]


def _comparable(key: str, config: Config) -> Any:
    value = config.get(key)
    # PEFT stores this set as a list, in arbitrary order.
    return sorted(map(str, value)) if key == "target_modules" and isinstance(value, list) else value
