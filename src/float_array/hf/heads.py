"""The heads of classifiers, and the entries of the config that describe them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from float_array.hf.config import Config, updated
from float_array.weights.ties import Named

TASK_HEAD = re.compile(r"(classifier|pre_classifier|score|qa_outputs|classification_head)\.")

# What a base was trained with, and a fine-tune for another task does without.
PRETRAINING_HEAD = re.compile(
    r"(cls|lm_head|embed_out|lm_predictions|predictions|vocab_(transform|layer_norm|projector)"
    r"|(generator|discriminator)_(predictions|lm_head))\.|decoder\.(weight|bias)$"
)
POOLER = re.compile(r"(\w+\.)?pooler\.")

_OUTPUT = re.compile(r"(classifier|score|classification_head)(\.out_proj|\.\d)?\.weight")
_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# The families whose classifiers of a whole text have a pooler.
POOLED_TYPES = ("albert", "bert", "deberta", "deberta-v2", "ernie", "megatron-bert", "rembert")


def with_labels(config: Config, weights: Named) -> Config:
    """With a label for each row of the classifier's head. Those of another number are replaced."""
    outputs = [x for name, x in weights.items() if _OUTPUT.fullmatch(name) and x.ndim == 2]
    labels = config.get("id2label")
    old = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if len(outputs) != 1:
        return config
    if "Classification" not in (classes := str(config.get("architectures"))):
        # A language model's config, though its head has given way to a classifier's.
        if not re.search("CausalLM|MaskedLM|LMHead", classes) or any(
            map(PRETRAINING_HEAD.match, weights)
        ):
            return config
        if "score.weight" in weights and "score.bias" not in weights:
            config = with_task(config, {"task_type": "SEQ_CLS"})
    if (count := outputs[0].shape[0]) == old:
        return config
    entries = {
        "id2label": {str(i): f"LABEL_{i}" for i in range(count)},
        "label2id": {f"LABEL_{i}": i for i in range(count)},
    }
    return updated(config, (), entries | dict.fromkeys({"num_labels", "_num_labels"}))


def with_task(config: Config, adapter_config: Mapping[str, Any]) -> Config:
    """With the class that an adapter was trained in, in place of its base's."""
    mapping = adapter_config.get("auto_mapping")
    trained = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    task, old = _CLASSES.get(str(adapter_config.get("task_type"))), config.get("architectures")
    if not trained and task and old and isinstance(old, list):
        trained = re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", str(old[0])) + task
    return config | {"architectures": [trained]} if trained else config


def has_pooler(adapter_config: Mapping[str, Any], head: Collection[str]) -> bool:
    """Whether the class that was trained uses its base's pooler. RoBERTa's head has its own."""
    kind = f"{adapter_config.get('task_type')} {adapter_config.get('auto_mapping')}"
    whole_text = "SEQ_CLS" in kind or "SequenceClassification" in kind or "MultipleChoice" in kind
    return whole_text and "classifier.dense.weight" not in head
