"""Which tensors stay in float32 when a model is cast to 16 bits, and the dtype in its config."""

import re
from collections import Counter
from collections.abc import Collection

from float_array.base.dtypes import DType, is_floating
from float_array.hf.config import DTYPE_KEYS, MODEL_DTYPES, Config, sections, with_section_entries
from float_array.weights.scales import scales_by_codes
from float_array.weights.weight_map import WeightMap

# These router biases select a token's experts, by differences too small for 16 bits.
_IN_ANY_MODEL = ("e_score_correction_bias", "expert_bias")

# Each table maps model types to parts of tensor names, both separated by spaces. The tables follow
# `_keep_in_fp32_modules_strict` and `_keep_in_fp32_modules` of transformers 5.27, and
# `_keep_in_fp32_modules` of diffusers 0.43.
_TRANSFORMERS = {
    "axk1 axk2 bailing_hybrid deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
    "dots3_note dots3_note_text ernie4_5_moe ernie4_5_vl_moe ernie4_5_vl_moe_text exaone_moe flint "
    "glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text glm5_next glm5_next_text glm_moe_dsa hy_v3 "
    "hy_v4 hy_v4_vl kimi_linear minicpm5_moe nemotron_h solar_open "
    "unlimited_ocr_text": "gate.weight",
    "beam inkling2 inkling2_text inkling2_loop inkling2_loop_text mimo_v2_flash mistral_large4 "
    "mistral_large4_text muse_spark muse_spark_text": "mlp.gate.weight",
    "bailing_hybrid glm5_next glm5_next_text": "A_log conv1d dt_bias",
    "deepseek_v4 flint hy_v4 hy_v4_vl openai_privacy_filter": "sinks",
    "inkling2 inkling2_text inkling2_loop inkling2_loop_text": "attention_input final_input "
    "mlp_input post_attention_convolution post_mlp_convolution sconv.conv1d",
    "apertus1p5": "audio_tokenizer vision_tokenizer",
    "cohere_asr_v2": "alignment_head",
    "deepseek_v4": "attn_hc ffn_hc hc_head norm position_bias",
    "ergo": "embed_tokens mlp.gate.linear.weight norm residual_gate",
    "esmfold2": "boundaries distogram_head fourier norm.bias norm.weight norm_mix norm_single "
    "norm_start",
    "glm5_next glm5_next_text": "attn_hc.base attn_hc.scale ffn_hc.base ffn_hc.scale",
    "gradium_phonon_tts pocket_tts": "freqs latent_mean latent_std",
    "granite_speech5_ctc granite_speech5_encoder": "conv.norm",
    "hy_v4 hy_v4_vl": "base fn k_norm lm_head scale weights_proj",
    "inkling_mm_model inkling_text": "attn_sconv gate.global_scale k_sconv mlp_sconv v_sconv",
    "inkling2_loop inkling2_loop_text": "forget_gate_proj message_gate_proj message_input",
    "kimi_linear": "dt_bias",
    "kyutai_speech_to_text": "codec_model",
    "mistral_large4 mistral_large4_text": "rotary_emb",
    "muse_spark muse_spark_text": "residual_gate",
    "nemo_speechlm": "audio_tower multi_modal_projector",
    "slanext": "structure_attention_cell structure_generator",
    "voxtral": "embed_positions",
}
_TRANSFORMERS_IN_FLOAT16 = {
    "mt5 pop2piano t5 udop umt5": ".wo.",
    "afmoe gpt_oss": "norm",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4 mistral_large4_text": "indexer.weights_proj",
    "blip-2 instructblip instructblipvideo": "query_tokens",
    "blip-2": "qformer",
    "deepseek_v4": "compressor.gate_proj compressor.kv_proj indexer.gate_proj indexer.kv_proj "
    "scorer.weights_proj",
    "inkling2_loop inkling2_loop_text": "message_gate.down_proj",
    "longcat_flash": "classifier.weight",
    "rwkv": "time_decay time_first",
}
# The keys are prefixes of class names. diffusers matches only whole dot-separated name parts.
_DIFFUSERS = {
    "AnyFlow ChronoEditT HeliosT SkyReelsV2T WanAnimate WanT WanVACET": "norm1 norm2 norm3 rope "
    "scale_shift_table time_embedder",
    "AutoencoderKLMiniMaxH3": "encoder norm1 norm2 norm_out quant_conv scale1 scale2",
    "AutoencoderKLMiniMaxH3Audio": "dec_in_proj decoder logs_proj mean_proj pre_block",
    "AutoencoderKLPH3Image": "encoder proj_out quant_conv",
    "Cosmos3Omni": "time_embedder",
    "CosmosControlNet CosmosTransformer": "learnable_pos_embed",
    "Flux3Transformer Krea2Transformer": "norm_k norm_q",
    "HeliosT": "history_key_scale",
    "JoyImageEdit": "norm1 norm2 norm_out time_embedder",
    "Kandinsky5 Kandinsky6 KandinskyS2V": "modulation time_embeddings",
    "Kandinsky5 KandinskyS2V": "text_modulation visual_modulation",
    "Kandinsky6SR": "pooled_bias",
    "KandinskyS2V": "cross_attention_norm cross_attention_norm_v2a feed_forward_norm key_norm norm "
    "query_norm self_attention_norm",
    "Krea2Transformer": "norm norm1 norm2",
    "MiniMaxH3ImageTransformer": "pdd_proj_out proj_in rope time_embedder",
    "MiniMaxH3Transformer": "audio_proj_in audio_proj_out proj_in proj_out rope time_embedder",
    "PAN2Transformer": "linear scale_shift_table_context time_embedder",
    "PH3ImageTextConnector": "input_mean input_std output_mean output_std proj sink_embedding",
    "RFD4ProteinaAutoencoder": "latent_decoder_mean_n_log_scale norm",
    "RFD4ProteinaTransformer": "cond_factory ln_out norm",
    "WanAnimate2": "modulation time_embedding time_projection",
    "WanAnimateT": "motion_synthesis_weight",
}


def _float32_pattern(config: Config | None, in_float16: bool) -> re.Pattern[str]:
    """Return a regex for the names of the tensors that transformers or diffusers loads in float32.

    With `in_float16`, it also matches the tensors that need float32 only in a float16 model.
    """
    types = {str(part.get("model_type")) for _, part in sections(config or {})}
    rows = [*_TRANSFORMERS.items(), *(_TRANSFORMERS_IN_FLOAT16.items() if in_float16 else ())]
    parts = [part for key, text in rows if types & {*key.split()} for part in text.split()]
    patterns = [*map(re.escape, (*_IN_ANY_MODEL, *parts))]
    for key, text in _DIFFUSERS.items():
        if str((config or {}).get("_class_name")).startswith(tuple(key.split())):
            patterns += [rf"(^|\.){part}(\.|$)" for part in text.split()]
    return re.compile("|".join(patterns))


def kept_in_float32(weights: WeightMap, target: DType) -> list[str]:
    """Return the names of the float32 tensors that a cast to `target` should not convert.

    If most of the model already has fewer than 32 bits, its authors chose float32 for the rest, so
    all float32 tensors except quantization scales are returned. Otherwise only the tensors that the
    model's library loads in float32 are returned.
    """
    float32 = [name for name, array in weights.items() if array.dtype == "float32"]
    if target.itemsize >= 4 or not float32:
        return []
    codes = scales_by_codes(weights)
    scales = {name for names in codes.values() for name in names}
    float32 = [name for name in float32 if name not in scales]
    if (config := weights.description.read_config()) is not None:
        floats = {name for name, x in weights.items() if is_floating(x.dtype)}
        narrow = {name for name in floats if weights[name].dtype.itemsize < 4} | {*codes}
        if sum(weights[n].size for n in float32) < sum(weights[n].size for n in narrow):
            return float32
    return [*filter(_float32_pattern(config, target != "bfloat16").search, float32)]


def with_config_dtype(config: Config, dtype: str, present: Collection[str] = ()) -> Config:
    """Return a copy of `config` whose dtype entries name `dtype`.

    An entry that names one of the dtypes in `present` is not changed. The entries matter because
    transformers casts the weights to the config's dtype, which would undo a conversion.
    """
    for path, section in [*sections(config)] if dtype in MODEL_DTYPES else ():
        stale = [key for key in DTYPE_KEYS if section.get(key) in MODEL_DTYPES]
        stale = [key for key in stale if section[key] not in present]
        config = with_section_entries(config, path, dict.fromkeys(stale, dtype))
    return config


def values_by_dtype(weights: WeightMap, config: Config) -> Counter[str]:
    """Count a model's floating-point elements by dtype, to find the model's main dtype.

    Tensors that the model's library always loads in float32 are not counted. Neither are vectors
    and scalars, unless the model has no matrix.
    """
    exempt = _float32_pattern(config, in_float16=True)
    arrays = [x for n, x in weights.items() if is_floating(x.dtype) and not exempt.search(n)]
    counts = Counter[str]()
    for array in [x for x in arrays if x.ndim > 1] or arrays:
        counts[array.dtype.name] += array.size
    return counts
