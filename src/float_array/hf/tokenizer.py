"""A tokenizer's files, and the special tokens that a model's configs repeat."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from float_array.hf.config import Config, text_setting, with_text_setting

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# Files that a library acts on if it finds them, so that another model's must not stay.
TOKENIZER_FILE = re.compile(
    r"(tokenizer|vocab|merges|added_tokens|special_tokens_map|spiece|sentencepiece|tekken"
    r"|chat_template|additional_chat_templates)([._/].*)?(?<!\.py)"
)
VOCABULARY_FILE = re.compile(r"(tokenizer|vocab|merges|spiece|sentencepiece|tekken)\..*")
PROCESSOR_FILE = re.compile(r"(video_)?(pre)?processor_config\.json")

# What transformers takes from config.json for a model that has no generation config.
_GENERATION_KEYS = re.compile(
    r"\w+_token_id|(max|min)_length|do_sample|num_beams|early_stopping|temperature|top_[kp]"
    r"|(length|repetition)_penalty|no_repeat_ngram_size|(begin_)?suppress_tokens"
)

Read = Callable[[str], bytes | None]  # a file's content by its name


def _json(read: Read, name: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(read(name) or "{}"), dict):
            return content
    return {}


def token_numbers(read: Read) -> dict[str, Any]:
    """The number of each token, as far as a format that is text shows it."""
    whole = _json(read, "tokenizer.json")
    tokens = whole["model"].get("vocab") if isinstance(whole.get("model"), dict) else None
    tokens = tokens or _json(read, "vocab.json")
    if not tokens and (text := read("vocab.txt")):
        tokens = re.split(r"\r\n?|\n", text.decode("utf-8-sig", "replace"))
    if isinstance(tokens, list):  # of tokens, or of tokens and their scores
        tokens = {str(x[0] if isinstance(x, list) else x): i for i, x in enumerate(tokens) if x}
    numbers = (tokens if isinstance(tokens, dict) else {}) | _json(read, "added_tokens.json")
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        added = _json(read, TOKENIZER_CONFIG).get("added_tokens_decoder", {})
        numbers |= {token["content"]: int(number) for number, token in added.items()}
        numbers |= {token["content"]: token["id"] for token in whole.get("added_tokens", ())}
    return numbers


def special_tokens(read: Read) -> dict[str, int]:
    """Entries such as "eos_token_id", for the tokens that the tokenizer defines."""
    named = _json(read, "special_tokens_map.json") | _json(read, TOKENIZER_CONFIG)
    tokens = {key: named.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in tokens.items() if x}
    numbers = token_numbers(read) if texts else {}
    return {f"{key}_id": numbers[str(x)] for key, x in texts.items() if str(x) in numbers}


def with_special_tokens(config: Config, tokens: dict[str, int], *, generation: bool) -> Config:
    """As transformers' Trainer changes them. A generation config loses no stop token."""
    for key, number in tokens.items():
        old = text_setting(config, key)
        numbers = old if isinstance(old, list) else [] if old is None else [old]
        if number not in numbers:
            adds = key == "eos_token_id" and (generation or isinstance(old, list))
            config = with_text_setting(config, key, [number, *numbers] if adds else number)
    return config


def has_tokens_of(read: Read, trained: Read) -> bool:
    """Whether one tokenizer has the special tokens of another, and all its tokens' numbers."""
    has_special = special_tokens(trained).items() <= special_tokens(read).items()
    return has_special and token_numbers(trained).items() <= token_numbers(read).items()


def generation_config_for(config: Config, tokens: dict[str, int]) -> Config | None:
    """What transformers would make of `config`, if a new stop token calls for such a file."""
    old = text_setting(config, "eos_token_id")
    if old is None or tokens.get("eos_token_id") in (
        None,
        *(old if isinstance(old, list) else [old]),
    ):
        return None
    parts = config | {key: text_setting(config, key) for key in ("bos_token_id", "eos_token_id")}
    return {key: x for key, x in parts.items() if _GENERATION_KEYS.fullmatch(key) and x is not None}
