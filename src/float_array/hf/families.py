"""The table of model families whose checkpoints differ from their loaded transformers models.

Since version 5, transformers stacks the experts of a layer into two 3-D parameters as it loads
them: `experts.gate_up_proj` and `experts.down_proj`. Such experts are called fused. Most
checkpoints store one matrix for each expert and projection instead, and such experts are called
separate. The renames that need no knowledge of the family are in `key_mapping.py`.
"""

from typing import Any, Literal, NamedTuple

from float_array.hf.config import sections

GATE_UP, DOWN = "gate_up_proj", "down_proj"


class Family(NamedTuple):
    """How the checkpoints of some model types differ from the loaded models.

    Attributes:
        model_types: The values of `model_type` in config.json, separated by spaces.
        projections: The module names of a separate expert's gate, up and down projections. A fused
            expert has all rows of the gate projection, and then all rows of the up projection.
            This is empty if the family's experts are always fused.
        renames: Pairs of a regular expression and its replacement, which turn a stored name into
            the loaded name, and leave the loaded name unchanged.
        axes: The axes of a fused expert. "either" means that a model that transformers 5 has
            loaded has (out, in), but that a checkpoint may have (in, out).
        is_transposed: Whether the experts' module sets the attribute of this name, which PEFT
            reads.
    """

    model_types: str
    projections: tuple[str, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    axes: Literal["out, in", "in, out", "either"] = "out, in"
    is_transposed: bool = False


_NAMED = ("gate_proj", "up_proj", "down_proj")
_NUMBERED = ("w1", "w3", "w2")
_MLP = (r"\.block_sparse_moe\.", ".mlp.")

FAMILIES = (
    Family("mixtral minimax minimax_m2", _NUMBERED, (_MLP,)),
    Family("phimoe", _NUMBERED, (_MLP, (r"\.mlp\.gate\.", ".mlp.router."))),
    Family("lfm2_moe", _NUMBERED),
    Family("qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text", _NAMED),
    Family("qwen3_omni_moe qwen3_omni_moe_text qwen3_omni_moe_thinker", _NAMED),
    Family("qwen3_vl_moe qwen3_vl_moe_text", _NAMED, axes="either"),
    Family("deepseek_v2 deepseek_v3 deepseek_v32", _NAMED),
    Family("glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa", _NAMED),
    Family("olmoe flex_olmo", _NAMED),
    Family("afmoe cohere2_moe dots1 hunyuan_v1_moe jamba longcat_flash solar_open", _NAMED),
    Family("ernie4_5_moe", _NAMED, ((r"\.mlp\.moe_statics\.", ".mlp.gate.moe_statics."),)),
    Family("exaone_moe", _NAMED, ((r"\.mlp\.e_score_", ".mlp.gate.e_score_"),)),
    Family(
        "granitemoe granitemoeshared granitemoehybrid",
        renames=(
            (r"_moe\.input_linear\.weight$", f"_moe.experts.{GATE_UP}"),
            (r"_moe\.output_linear\.weight$", f"_moe.experts.{DOWN}"),
            (r"_moe\.router\.layer\.", "_moe.router."),
        ),
    ),
    Family("gpt_oss", axes="in, out", is_transposed=True),
    Family("llama4 llama4_text", axes="in, out"),
)

_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types.split()}


def family_of(*configs: Any) -> Family | None:
    """Return the family of the first config that has a known `model_type`, in any section."""
    parts = (part for config in configs if isinstance(config, dict) for _, part in sections(config))
    return next(filter(None, (_BY_MODEL_TYPE.get(str(x.get("model_type"))) for x in parts)), None)
