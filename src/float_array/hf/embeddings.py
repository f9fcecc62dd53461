"""Finds a language model's token embeddings and output head, and how they are tied."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from float_array.hf.config import TIED, is_tied, model_setting, with_config, with_text_setting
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

# The name of the output head, by model type, where it is not "lm_head" and has no bias from which
# the name could be inferred.
_HEAD_NAMES = {
    **dict.fromkeys(("biogpt", "trocr"), "output_projection"),
    **dict.fromkeys(("canary", "cohere_asr", "cohere_asr_v2"), "proj_out"),
    **dict.fromkeys(("moonshine", "moonshine_streaming", "whisper"), "proj_out"),
    **dict.fromkeys(("gpt_neox", "gpt_neox_japanese"), "embed_out"),
    **dict.fromkeys(("t5gemma", "t5gemma2"), "lm_head.out_proj"),
    "kosmos-2": "text_model.lm_head",
    "rwkv": "head",
}


class Vocabulary(NamedTuple):
    """The tensors of a language model whose size depends on the number of tokens."""

    size: int
    names: list[str]  # the embeddings, the head and its biases, whether stored or not
    implied: dict[str, str]  # maps each tied tensor that is not stored to the stored one
    separable: bool  # whether a config can untie the head from the embedding


def find_vocabulary(
    weights: WeightMap, other_names: Collection[str], class_hints: Collection[object]
) -> Vocabulary:
    """Find the embeddings, output head and head biases of a model, and the ties among them.

    Args:
        weights: The model.
        other_names: Tensor names known from elsewhere, such as an adapter. They can reveal the name
            of a tied head that is not stored.
        class_hints: Class names or task types, besides the config's, that can show that the model
            has a language-model head.
    """
    matrices = [name for name, x in weights.items() if x.ndim == 2]
    configured = model_setting(weights, "vocab_size") if matrices else None
    vocab_sized = [n for n in matrices if weights[n].shape[0] == configured]
    embeddings = (
        [*filter(_EMBEDDING.search, vocab_sized)]
        or [name for name in vocab_sized if "emb" in name and not HEAD.search(name)]
        or [*filter(_EMBEDDING.search, matrices)]
    )
    if not embeddings:  # a file may store tied weights under the head's name only
        heads = [*filter(HEAD.search, vocab_sized)] if is_tied(weights) else []
        return Vocabulary(weights[heads[0]].shape[0] if heads else 0, heads, {}, not heads)
    embedding = max(embeddings, key=lambda n: (n.endswith("shared.weight"), weights[n].shape[0]))
    size = weights[embedding].shape[0]
    embeddings = [name for name in embeddings if weights[name].shape[0] == size]
    heads = [n for n, x in weights.items() if x.shape[:1] == (size,) and HEAD.search(n)]
    biases = [
        name
        for name, x in weights.items()
        if x.shape == (size,) and any(HEAD.search(head) for head in _weights_of_bias(name))
    ]
    implied = {}
    if not heads and is_tied(weights) is not False:
        heads = _unstored_head(weights, biases, other_names, class_hints)
        implied = dict.fromkeys(heads, embedding)
    for head in heads:  # BERT's head has two names for its bias
        if head.endswith(".decoder.weight") and len(biases) == 1:
            both = {head.replace(".decoder.weight", end) for end in (".bias", ".decoder.bias")}
            implied |= dict.fromkeys(both - {*biases}, biases[0])
    if shared := embedding.endswith("shared.weight"):
        copies = [embedding.replace("shared", f"{x}.embed_tokens") for x in ("encoder", "decoder")]
        implied |= {name: embedding for name in copies if name not in weights}
    logit_biases = [name for name in weights if name.endswith("final_logits_bias")]
    names = list(dict.fromkeys([*embeddings, *heads, *biases, *implied, *logit_biases]))
    # T5 cannot be untied: it would also stop scaling its outputs.
    can_untie = len(embeddings) == 1 or not heads or is_tied(weights) is False
    return Vocabulary(size, names, implied, can_untie and not shared)


def _weights_of_bias(bias: str) -> list[str]:
    """Return the names of the head weights that a bias could belong to, the likelier one first."""
    module = bias.removesuffix(".bias")
    return [] if module == bias else [f"{module}.decoder.weight", f"{module}.weight"]


def _unstored_head(
    weights: WeightMap, biases: list[str], other_names: Collection[str], hints: Collection[object]
) -> list[str]:
    """Infer the name of an output head that a checkpoint omits because it is the embedding.

    Returns a list with that one tensor name, or an empty list if the model seems to have no head.
    """
    if named := [name for name in other_names if HEAD.search(name) and name not in weights]:
        return named[:1]
    for bias in biases:
        nested, plain = _weights_of_bias(bias)
        inner = any(name.startswith(bias[:-4]) and name != bias for name in weights)
        return [nested if inner and HEAD.search(nested) else plain]
    config = weights.description.read_config() or {}
    if any(HAS_HEAD.search(str(kind)) for kind in [config.get("architectures"), *hints]):
        return [f"{_HEAD_NAMES.get(str(config.get('model_type')), 'lm_head')}.weight"]
    return []


def with_explicit_heads(maps: Sequence[WeightMap]) -> list[WeightMap]:
    """Return the models with an explicit output head in each, if any of them stores a head.

    A model whose head is tied gets its embedding under the head's name, so that it can be merged or
    compared with a model that has a separate head.
    """
    heads = {name: x for x in maps for name in x if HEAD.search(name)}
    result = []
    for weights in maps:
        missing = [name for name in heads if name not in weights]
        if missing and weights.description.read_config() is not None:
            vocabulary = find_vocabulary(weights, missing, ())
            if vocabulary.separable and (ties := vocabulary.implied):
                with_head = heads[missing[0]]
                weights = weights | {n: weights[tie] for n, tie in ties.items() if n in with_head}
                if is_tied(with_head) is False:
                    config = weights.description.config
                    weights = with_config(weights, with_text_setting(config, TIED, False, True))
        result.append(weights)
    return result
