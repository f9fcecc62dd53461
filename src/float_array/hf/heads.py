"""Task heads, such as classifiers, and the config entries that describe them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from float_array.hf.config import Config, with_section_entries
from float_array.weights.ties import NamedArrays

TASK_HEAD = re.compile(r"(classifier|pre_classifier|score|qa_outputs|classification_head)\.")

# The heads used for pretraining, which a fine-tune for another task drops.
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
# The model types whose sequence classifiers use the base model's pooler.
POOLED_TYPES = ("albert", "bert", "deberta", "deberta-v2", "ernie", "megatron-bert", "rembert")


def with_labels(config: Config, weights: NamedArrays) -> Config:
    """Return a copy of `config` that has one label for each output row of the classifier head.

    If the config has a different number of labels, they are replaced with "LABEL_0" and so on.
    """
    outputs = [x for name, x in weights.items() if _OUTPUT.fullmatch(name) and x.ndim == 2]
    labels = config.get("id2label")
    old = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if len(outputs) != 1:
        return config
    if "Classification" not in (classes := str(config.get("architectures"))):
        # The config may still name a language model whose head was replaced by a classifier.
        was_language_model = re.search("CausalLM|MaskedLM|LMHead", classes)
        if not was_language_model or any(map(PRETRAINING_HEAD.match, weights)):
            return config
        if "score.weight" in weights and "score.bias" not in weights:
            config = with_task(config, {"task_type": "SEQ_CLS"})
    if (count := outputs[0].shape[0]) == old:
        return config
    entries = {
        "id2label": {str(i): f"LABEL_{i}" for i in range(count)},
        "label2id": {f"LABEL_{i}": i for i in range(count)},
    }
    return with_section_entries(config, (), entries | dict.fromkeys({"num_labels", "_num_labels"}))


def with_task(config: Config, adapter_config: Mapping[str, Any]) -> Config:
    """Return a copy of `config` for the task that a PEFT adapter was trained on.

    Its "architectures" names the model class for that task, such as BertForTokenClassification.
    """
    mapping = adapter_config.get("auto_mapping")
    trained = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    task, old = _CLASSES.get(str(adapter_config.get("task_type"))), config.get("architectures")
    if not trained and task and old and isinstance(old, list):
        trained = re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", str(old[0])) + task
    return config | {"architectures": [trained]} if trained else config


def has_pooler(adapter_config: Mapping[str, Any], head: Collection[str]) -> bool:
    """Return whether a PEFT adapter was trained in a model that uses a BERT-style pooler layer.

    `head` lists the tensor names of the classifier head. RoBERTa's head has a dense layer that
    replaces the pooler.
    """
    kind = f"{adapter_config.get('task_type')} {adapter_config.get('auto_mapping')}"
    pools_sequence = re.search("SEQ_CLS|SequenceClassification|MultipleChoice", kind)
    return bool(pools_sequence) and "classifier.dense.weight" not in head
