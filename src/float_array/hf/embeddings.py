"""The tensors of a language model that have a row for each token, and how they are tied."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from float_array.hf.config import TIED, is_tied, setting, with_config, with_text_setting
from float_array.weights.weight_map import WeightMap

TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_in|wte|shared|tokens_embed|(word|tok)_embeddings?|token_embedding"
    r"|backbone\.embeddings)\.weight$"
)
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_in|wte|w|shared|tokens_embed|(word_|tok_)?embeddings?)\.weight$"
)
HEAD = re.compile(
    r"(^|\.)(lm_head(\.out_proj)?|embed_out|proj_out|output_projection|vocab_projector|lm_loss"
    r"|generator_lm_head|pred_layer\.proj|(lm_head|predictions|mlm_score|head)\.decoder)\.weight$"
    r"|^(decoder|head|output)\.weight$"
)
HAS_HEAD = re.compile(r"CausalLM|MaskedLM|LMHead|ConditionalGeneration|_LM\b")

# The heads that are not called lm_head, and have no bias to show their name.
_HEADS = {
    "biogpt": "output_projection",
    "canary": "proj_out",
    "cohere_asr": "proj_out",
    "cohere_asr_v2": "proj_out",
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
    "kosmos-2": "text_model.lm_head",
    "moonshine": "proj_out",
    "moonshine_streaming": "proj_out",
    "rwkv": "head",
    "t5gemma": "lm_head.out_proj",
    "t5gemma2": "lm_head.out_proj",
    "trocr": "output_projection",
    "whisper": "proj_out",
}


class Vocabulary(NamedTuple):
    size: int
    names: list[str]  # the embeddings, the head and its biases, whether the file has them or not
    implied: dict[str, str]  # what a file leaves out, and the tensor that it is tied to
    separable: bool  # whether a config can say that they are tied no more


def vocabulary_of(
    weights: WeightMap, modules: Collection[str], kinds: Collection[object]
) -> Vocabulary:
    """`modules` are more names of the model's tensors, and `kinds` more of its class or task."""
    matrices = [name for name, x in weights.items() if x.ndim == 2]
    sized = [name for name in matrices if weights[name].shape[0] == setting(weights, "vocab_size")]
    tables = (
        [*filter(_EMBEDDING.search, sized)]
        or [name for name in sized if "emb" in name and not HEAD.search(name)]
        or [*filter(_EMBEDDING.search, matrices)]
    )
    if not tables:  # a file may keep a tie under the name of its head alone
        heads = [*filter(HEAD.search, sized)] if is_tied(weights) else []
        return Vocabulary(weights[heads[0]].shape[0] if heads else 0, heads, {}, not heads)
    table = max(tables, key=lambda name: (name.endswith("shared.weight"), weights[name].shape[0]))
    size = weights[table].shape[0]
    tables = [name for name in tables if weights[name].shape[0] == size]
    heads = [n for n, x in weights.items() if x.shape[:1] == (size,) and HEAD.search(n)]
    biases = [
        name
        for name, x in weights.items()
        if x.shape == (size,) and any(HEAD.search(head) for head in _heads_of(name))
    ]
    implied = {}
    if not heads and is_tied(weights) is not False:
        heads = _absent_head(weights, biases, modules, kinds)
        implied = dict.fromkeys(heads, table)
    for head in heads:  # BERT's head has its bias under two names
        if head.endswith(".decoder.weight") and len(biases) == 1:
            both = {head.replace(".decoder.weight", end) for end in (".bias", ".decoder.bias")}
            implied |= dict.fromkeys(both - {*biases}, biases[0])
    if shared := table.endswith("shared.weight"):
        ends = [table.replace("shared", f"{x}.embed_tokens") for x in ("encoder", "decoder")]
        implied |= {name: table for name in ends if name not in weights}
    extras = [name for name in weights if name.endswith("final_logits_bias")]
    names = list(dict.fromkeys([*tables, *heads, *biases, *implied, *extras]))
    # T5 takes an untied config to mean that its outputs are not scaled.
    plain = len(tables) == 1 or not heads or is_tied(weights) is False
    return Vocabulary(size, names, implied, plain and not shared)


def _heads_of(bias: str) -> list[str]:
    """The weights that it could belong to, the likelier first."""
    module = bias.removesuffix(".bias")
    return [] if module == bias else [f"{module}.decoder.weight", f"{module}.weight"]


def _absent_head(
    weights: WeightMap, biases: list[str], modules: Collection[str], kinds: Collection[object]
) -> list[str]:
    if named := [name for name in modules if HEAD.search(name) and name not in weights]:
        return named[:1]
    for bias in biases:
        nested, plain = _heads_of(bias)
        inner = any(name.startswith(bias[:-4]) and name != bias for name in weights)
        return [nested if inner and HEAD.search(nested) else plain]
    config = weights.description.read_config() or {}
    if any(HAS_HEAD.search(str(kind)) for kind in [config.get("architectures"), *kinds]):
        return [f"{_HEADS.get(str(config.get('model_type')), 'lm_head')}.weight"]
    return []


def with_heads_alike(maps: Sequence[WeightMap]) -> list[WeightMap]:
    """Where one has a head of its own, those whose head is their embedding get that as a head."""
    heads = {name: x for x in maps for name in x if HEAD.search(name)}
    result = []
    for weights in maps:
        lacking = [name for name in heads if name not in weights]
        if lacking and weights.description.read_config() is not None:
            vocabulary = vocabulary_of(weights, lacking, ())
            if vocabulary.separable and (ties := vocabulary.implied):
                donor = heads[lacking[0]]
                weights = weights | {n: weights[tie] for n, tie in ties.items() if n in donor}
                if is_tied(donor) is False:
                    config = weights.description.config
                    weights = with_config(weights, with_text_setting(config, TIED, False, True))
        result.append(weights)
    return result
