"""A small transformers model of each family whose checkpoint differs from its state dict."""

import warnings
from copy import deepcopy

from tests.platforms import optional

TEXT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "intermediate_size": 24, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
LINEAR = {f"linear_{x}_head_dim": 4 for x in ("key", "value")}
LINEAR |= {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
LINEAR |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
CLIP = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP |= {"intermediate_size": 24, "image_size": 8, "patch_size": 4}
VISUAL = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "patch_size": 2}
VISUAL |= {"out_hidden_size": 16}


def settings(width):
    """Return the class name and config of each family, for experts with `width` hidden units."""
    top = TEXT | {"num_experts_per_tok": 2}
    local = top | {"num_local_experts": 3, "intermediate_size": width}
    qwen = top | {"num_experts": 3, "moe_intermediate_size": width, "head_dim": 8}
    shared = qwen | {"shared_expert_intermediate_size": 12}
    routed = top | {"n_routed_experts": 4, "moe_intermediate_size": width, "n_group": 1}
    routed |= {"topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 2}
    rope = {"rope_parameters": ROPE}
    qwen3_5 = {key: x for key, x in (shared | LINEAR).items() if key != "intermediate_size"}
    qwen3_5 |= {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0}}

    def multimodal(name, text, vision, **more):
        return f"{name}ForConditionalGeneration", {
            "text_config": text,
            "vision_config": vision,
        } | more

    return {
        "mixtral": ("MixtralForCausalLM", local),
        "qwen2_moe": ("Qwen2MoeForCausalLM", shared),
        "qwen3_moe": ("Qwen3MoeForCausalLM", qwen | {"tie_word_embeddings": True}),
        "qwen3_next": ("Qwen3NextForCausalLM", shared | LINEAR),
        "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen3_5),
        "qwen3_5_moe": multimodal("Qwen3_5Moe", qwen3_5, VISUAL),
        "qwen3_vl_moe": multimodal(
            "Qwen3VLMoe", qwen | rope, VISUAL | {"deepstack_visual_indexes": [0]}
        ),
        "deepseek_v3": ("DeepseekV3ForCausalLM", routed | LATENT | {"v_head_dim": 4}),
        "glm4_moe": ("Glm4MoeForCausalLM", routed | {"head_dim": 8}),
        "olmoe": ("OlmoeForCausalLM", top | {"num_experts": 3, "intermediate_size": width}),
        "gpt_oss": ("GptOssForCausalLM", local | {"head_dim": 8}),
        "granitemoe": ("GraniteMoeForCausalLM", local),
        "phimoe": ("PhimoeForCausalLM", local),
        "llama4_text": ("Llama4ForCausalLM", local | {"head_dim": 8, "intermediate_size_mlp": 8}),
        "llava": multimodal(
            "Llava",
            TEXT | {"model_type": "llama"},
            CLIP | {"model_type": "clip_vision_model"},
            image_token_index=39,
        ),
        "gemma3": multimodal("Gemma3", TEXT | {"head_dim": 8}, CLIP, mm_tokens_per_image=4),
        "qwen2_vl": multimodal("Qwen2VL", TEXT | rope, VISUAL | {"embed_dim": 16}),
        "qwen2_5_vl": multimodal("Qwen2_5_VL", TEXT | rope, VISUAL),
    }


KINDS = list(settings(0))
# With 16 hidden units, these widths make down_proj square, and gate_up_proj square.
SQUARE_DOWN, SQUARE_GATE_UP, OBLONG = 16, 8, 12


def shake(parameters):
    torch = optional("torch")
    for parameter in parameters:
        parameter.data += torch.randn_like(parameter) / 5


def saved_model(folder, kind, width=OBLONG, **changes):
    """Save a model with random weights in `folder`, and return the model."""
    torch = optional("torch")
    transformers = optional("transformers")
    torch.manual_seed(0)
    name, config = settings(width)[kind]
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**deepcopy(config) | changes))
    shake(model.parameters())
    model.save_pretrained(folder)
    return model.eval()


def saved_adapter(folder, model, **options):
    """Save an adapter with random factors in `folder`, and return the unmerged PEFT model."""
    peft = optional("peft")
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **deepcopy(options)))
        shake(parameter for parameter in model.parameters() if parameter.requires_grad)
        model.save_pretrained(folder)
    return model
