"""Decides which tensors of a model are the matrices of linear layers that can be quantized.

A checkpoint does not record the classes of its modules, so the rules use names. The same rules go
into the "ignore" list of the quantization config as regular expressions. They must match there
even though transformers and vLLM rename modules as they load them, and create modules that are not
stored, such as a tied head.
"""

import re
from collections.abc import Collection, Iterable

from float_array.hf.config import Config, sections
from float_array.hf.embeddings import HEAD, TOKEN_EMBEDDING
from float_array.weights.ties import NamedArrays


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each rule matches from the start of a module's name, as in compressed-tensors.
_TABLES_AND_HEADS = (
    r"(.*\.)?(\w*(embed|embd|_emb\b|norm$|relative_attention_bias)\w*|wte|wpe|shared|emb"
    r"|(\w+_)?head|classifier|score|pooler|eh_proj|lora_[AB])(\.|$)"
)
# The few outputs of these layers choose experts or tokens, or control a recurrent state.
_ROUTERS = (
    r"(.*\.)?(gate|(\w+_)?router|shared_expert_gate|ffn_gate_inp|indexer|in_proj_(a|b|ba)|dt_proj)"
    r"(\.|$)"
)
# The encoders of images and sound are small and sensitive, and vLLM rarely supports quantized ones.
_TOWERS = (
    r"(.*\.)?(\w*(vision|visual|image|audio|speech|projector|connector|merger|perceiver|resampler"
    r"|qformer|vqmodel)\w*|vit|vpm|mlp1|sam_model)\."
)
# Outside its numbered layers, a model has position tables, heads and small projections.
_OUTSIDE_LAYERS = r"\w(?!.*\.\d+\.)"

# transformers' Conv1D is a linear layer with a transposed matrix, which cannot be quantized.
_CONV1D = re.compile(r"(.*\.)?(c_attn|q_attn|c_fc|c_proj)$")
_CONV1D_TYPES = {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}

# transformers 5.27 would load a quantized model of these types wrongly or not at all, mostly
# because it splits or renames their layers as it loads them.
UNLOADABLE_TYPES = _names(
    "cosmos3_omni dinov2 dinov2_with_registers ergo gradium_phonon_tts gte hrm_text "
    "inkling2_loop_text inkling2_text inkling_mm_model jina_embeddings_v3 lara_mini llama4_text "
    "minimax_m3_vl molmo2 molmo3 nomic_bert param2moe qianfan_ocr sapiens2 sarvam_moe "
    "tipsv2_vision_model"
)
# It cannot load models of these types if their layers are packed into integers. Most of them read
# each layer's `weight` as they are initialized, and a packed layer has none.
UNPACKABLE_TYPES = _names(
    "bailing_hybrid falcon falcon_mamba glm5_next gpt_bigcode kimi_linear kosmos-2 longt5 mamba "
    "mamba2 modernbert modernbert-decoder mt5 nanochat olmo_hybrid ovis2_5 pi05 pix2struct "
    "recurrent_gemma rwkv siglip siglip2 step3p7 t5 udop umt5 xlstm"
)
# It renames modules inside the layers of these types, so a config cannot ignore a single module by
# the name that it is stored under.
RENAMED_TYPES = _names(
    "axk2 bailing_hybrid cosmos3_edge deepseek_v4 dory exaone glm5_next hy_v3 hy_v4 hy_v4_vl "
    "kimi_linear laguna lfm3 minicpm5_moe mistral_large4 step3p7 vit"
)

EXPERT = r".*\.experts\.\d+\."  # matches a layer of an expert that is stored separately
_FUSED_EXPERTS = re.compile(r".*\.(experts|(in|out)put_linear)\.(?!\d)")


def model_types(config: Config) -> set[str]:
    """Return the `model_type` of a model and of each of its parts, such as a vision encoder."""
    return {str(part["model_type"]) for _, part in sections(config) if part.get("model_type")}


def matrices_of(weights: NamedArrays) -> dict[str, str]:
    """Return the module name of each tensor that may be a linear layer's matrix, by tensor name."""
    names = (name for name, x in weights.items() if x.ndim == 2 and name.endswith(".weight"))
    return {name: name.removesuffix(".weight") for name in names}


def fused_experts(weights: NamedArrays) -> list[str]:
    """Return the names of the tensors that stack the matrices of several experts."""
    return [name for name, x in weights.items() if x.ndim == 3 and _FUSED_EXPERTS.match(name)]


def default_rules(weights: NamedArrays, config: Config) -> list[str]:
    """Return regular expressions for the modules of a model that stay unquantized by default."""
    modules = matrices_of(weights).values()
    rules = [_TABLES_AND_HEADS, _ROUTERS]
    is_tower = [bool(re.match(_TOWERS, x)) for x in modules if not re.match(_OUTSIDE_LAYERS, x)]
    if not all(is_tower):  # an encoder that is the whole model is quantized
        rules.append(_TOWERS)
    return [*rules, _OUTSIDE_LAYERS] if is_tower and config.get("model_type") else rules


def linear_layers(weights: NamedArrays, config: Config, rules: Iterable[str]) -> list[str]:
    """Return the names of the matrices of linear layers, except in modules that match `rules`."""
    matrices, types = matrices_of(weights), model_types(config)
    # Without a config, the shape shows a Conv1D: these layers have more outputs than inputs.
    widening = (weights[x].shape for x in matrices if x.endswith(("c_attn.weight", "c_fc.weight")))
    has_conv1d = bool(types & _CONV1D_TYPES) or any(rows < columns for rows, columns in widening)
    is_skipped = re.compile("|".join(rules)).match
    skipped = {
        weights[name]._fa_source.identity()
        for name, module in matrices.items()
        if is_skipped(module)
        or (has_conv1d and _CONV1D.match(module))
        or (not types and (HEAD.search(name) or TOKEN_EMBEDDING.search(name)))
    }
    return [name for name in matrices if weights[name]._fa_source.identity() not in skipped]


def ignore_list(
    weights: NamedArrays, quantized: Collection[str], rules: Collection[str]
) -> list[str]:
    """Return the "ignore" entry of a compressed-tensors config, given the `quantized` tensors."""
    is_covered, endings = re.compile("|".join(rules)).match, set[str]()
    matrices = matrices_of(weights)
    for name in quantized:
        endings.update(_endings(matrices.pop(name)))
    names, patterns = ["lm_head"], [*rules]
    for module in matrices.values():
        names.append(module)
        if not is_covered(module):
            # The shortest ending that no quantized layer has still matches if a prefix is renamed.
            unique = [ending for ending in _endings(module) if ending not in endings]
            patterns += [rf"(.*\.)?{re.escape(ending)}$" for ending in unique[:1]]
    if fused_experts(weights) and not any(re.match(EXPERT, name) for name in quantized):
        patterns.append(r".*\.experts(\.|$)")  # vLLM counts fused experts as linear layers
    return [*dict.fromkeys([*names, *(f"re:{pattern}" for pattern in patterns)])]


def _endings(module: str) -> list[str]:
    """Return "fc", "h.3.fc" and "gpt.h.3.fc" for the module "gpt.h.3.fc".

    A layer's number keeps the word before it, so that it can be updated if layers are dropped.
    """
    parts = module.split(".")
    starts = [i for i, part in enumerate(parts) if i == 0 or not part.isdecimal()]
    return [".".join(parts[start:]) for start in reversed(starts)]
