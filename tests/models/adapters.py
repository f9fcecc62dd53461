"""Small models, and the adapters that PEFT saves for them."""

import json
import warnings
from copy import deepcopy

import numpy as np

import float_array as fa
from tests.platforms import optional

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDER = SIZES | {"intermediate_size": 24}
SEQ2SEQ = {"vocab_size": 40, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ |= {f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")}
PICTURES = WIDER | {"image_size": 8, "patch_size": 4}

MODELS = {
    "llama": ("LlamaForCausalLM", WIDER),
    "tied": ("LlamaForCausalLM", WIDER | {"tie_word_embeddings": True}),
    "biased": ("LlamaForCausalLM", WIDER | {"attention_bias": True}),
    "gpt2": ("GPT2LMHeadModel", SIZES),
    "bigcode": ("GPTBigCodeForCausalLM", SIZES),
    "bert": ("BertForMaskedLM", WIDER),
    "roberta": ("RobertaForMaskedLM", WIDER),
    "distilbert": ("DistilBertForMaskedLM", SIZES | {"hidden_dim": 24}),
    "classifier": ("BertForSequenceClassification", WIDER),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ),
    "t5": ("T5ForConditionalGeneration", SIZES | {"d_ff": 24, "d_kv": 8}),
    "vit": ("ViTForImageClassification", PICTURES),
    "resnet": ("ResNetForImageClassification", {"hidden_sizes": [8], "depths": [1]}),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": WIDER | {"model_type": "llama"},
            "vision_config": PICTURES | {"model_type": "clip_vision_model"},
            "image_token_index": 39,
        },
    ),
}


def logits(model):
    torch = optional("torch")
    inputs = {"input_ids": torch.arange(3, 15).reshape(2, 6)}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.arange(384.0).reshape(2, 3, 8, 8).sin()}
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model.eval()(**inputs).logits.numpy()


def reloaded(kind, folder):
    """The model in a folder, which must have just the tensors that its class does."""
    transformers = optional("transformers")
    cls = getattr(transformers, MODELS[kind][0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def train(folder, kind, tokens=None, **options):
    """Saves `folder/base` and `folder/adapter`, and gives the PEFT model, unmerged."""
    peft = optional("peft")
    torch = optional("torch")
    transformers = optional("transformers")

    def shake(parameters):
        for parameter in parameters:
            parameter.data += torch.randn_like(parameter) / 5

    torch.manual_seed(0)
    cls = getattr(transformers, MODELS[kind][0])
    model = cls(cls.config_class(**deepcopy(MODELS[kind][1])))
    shake(model.parameters())
    model.save_pretrained(folder / "base")
    model = cls.from_pretrained(folder / "base")
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        options = {"r": 4, "lora_alpha": 6, **deepcopy(options)}  # PEFT changes its lists
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
        shake(parameter for parameter in model.parameters() if parameter.requires_grad)
        model.save_pretrained(folder / "adapter")
    return model


def by_hand(base, rank=2, seed=0, folder=None, **options):
    """An adapter for each matrix of `base`, and its config."""
    rng, adapter = np.random.default_rng(seed), {}
    for name, weight in base.items():
        if len(weight.shape) == 2:
            key = f"base_model.model.{name.removesuffix('.weight')}.lora_"
            adapter[f"{key}A.weight"] = rng.standard_normal((rank, weight.shape[1]), np.float32)
            adapter[f"{key}B.weight"] = rng.standard_normal((weight.shape[0], rank), np.float32)
            if options.get("use_dora"):
                adapter[f"{key}magnitude_vector"] = rng.random(weight.shape[0], np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, **options}
    if folder is not None:
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(config))
        fa.save(adapter, folder)
    return adapter, config


def update(adapter, module):
    """What `by_hand` adds to a module's weight, in float64."""
    a, b = (adapter[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
    return 2 * b.astype(np.float64) @ a
