"""Reads token ids from a tokenizer's files, and updates the special tokens in a model's configs."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from float_array.hf.config import Config, text_setting, with_text_setting

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# transformers loads any of these files that it finds, so those of an old model must be removed.
TOKENIZER_FILE = re.compile(
    r"(tokenizer|vocab|merges|added_tokens|special_tokens_map|spiece|sentencepiece|tekken"
    r"|chat_template|additional_chat_templates)([._/].*)?(?<!\.py)"
)
VOCABULARY_FILE = re.compile(r"(tokenizer|vocab|merges|spiece|sentencepiece|tekken)\..*")
PROCESSOR_FILE = re.compile(r"(video_)?(pre)?processor_config\.json")

# The keys that transformers reads from config.json if a model has no generation config.
_GENERATION_KEYS = re.compile(
    r"\w+_token_id|(max|min)_length|do_sample|num_beams|early_stopping|temperature|top_[kp]"
    r"|(length|repetition)_penalty|no_repeat_ngram_size|(begin_)?suppress_tokens"
)

Read = Callable[[str], bytes | None]  # returns a file's content, or None if there is no such file


def _read_json(read: Read, name: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or invalid."""
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(read(name) or "{}"), dict):
            return content
    return {}


def token_ids(read: Read) -> dict[str, Any]:
    """Return the id of each token, from a tokenizer's JSON and text files.

    Binary formats, such as SentencePiece models, are not read.
    """
    tokenizer = _read_json(read, "tokenizer.json")
    tokens = tokenizer["model"].get("vocab") if isinstance(tokenizer.get("model"), dict) else None
    tokens = tokens or _read_json(read, "vocab.json")
    if not tokens and (text := read("vocab.txt")):
        tokens = re.split(r"\r\n?|\n", text.decode("utf-8-sig", "replace"))
    if isinstance(tokens, list):  # a list of tokens, or of [token, score] pairs
        tokens = {str(x[0] if isinstance(x, list) else x): i for i, x in enumerate(tokens) if x}
    ids = (tokens if isinstance(tokens, dict) else {}) | _read_json(read, "added_tokens.json")
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        added = _read_json(read, TOKENIZER_CONFIG).get("added_tokens_decoder", {})
        ids |= {token["content"]: int(token_id) for token_id, token in added.items()}
        ids |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    return ids


def special_tokens(read: Read) -> dict[str, int]:
    """Return the ids of a tokenizer's BOS, EOS and padding tokens, by keys like "eos_token_id"."""
    named = _read_json(read, "special_tokens_map.json") | _read_json(read, TOKENIZER_CONFIG)
    tokens = {key: named.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in tokens.items() if x}
    ids = token_ids(read) if texts else {}
    return {f"{key}_id": ids[str(x)] for key, x in texts.items() if str(x) in ids}


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def with_special_tokens(config: Config, tokens: dict[str, int], *, generation: bool) -> Config:
    """Return a copy of `config` with new special token ids, set as transformers' Trainer does.

    In a generation config, or where the EOS ids are already a list, a new EOS id is added to the
    old ones, so that no stop token is lost.
    """
    for key, token_id in tokens.items():
        old = text_setting(config, key)
        if token_id not in (ids := _as_list(old)):
            extends = key == "eos_token_id" and (generation or isinstance(old, list))
            config = with_text_setting(config, key, [token_id, *ids] if extends else token_id)
    return config


def has_tokens_of(read: Read, trained: Read) -> bool:
    """Return whether one tokenizer has all the tokens of another, with the same ids and roles.

    `read` returns the files of the first tokenizer by name, and `trained` those of the other.
    """
    has_special = special_tokens(trained).items() <= special_tokens(read).items()
    return has_special and token_ids(trained).items() <= token_ids(read).items()


def generation_config_for(config: Config, tokens: dict[str, int]) -> Config | None:
    """Return the generation config that transformers would derive from a model's config.json.

    `tokens` has the special token ids of a new tokenizer. The result is None unless it changes the
    config's EOS token, because only then is a generation config needed to hold both.
    """
    old = text_setting(config, "eos_token_id")
    if old is None or tokens.get("eos_token_id") in (None, *_as_list(old)):
        return None
    parts = config | {key: text_setting(config, key) for key in ("bos_token_id", "eos_token_id")}
    return {key: x for key, x in parts.items() if _GENERATION_KEYS.fullmatch(key) and x is not None}
