"""Merge a LoRA adapter into a model, in memory that does not grow with the model.

`W + scale * (B @ A)` over loaded files is only a recipe. Saving runs it a block at a time.

    python examples/lora.py path/to/model path/to/adapter merged/

The adapter is a folder with adapter_config.json and adapter_model.safetensors.
"""

import argparse
import json
from pathlib import Path

import float_array as fa

PREFIX, A, B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def merge(base: fa.WeightMap, adapter: fa.WeightMap, scale: float, flip: bool) -> fa.WeightMap:
    """The merged weights. Nothing is read until they are used."""
    if others := [name for name in adapter if not name.endswith((A, B))]:
        raise SystemExit(f"The adapter has {others[0]!r}, which is no part of plain LoRA.")
    merged = fa.WeightMap(base, base.metadata)
    for module in [name.removesuffix(A) for name in adapter if name.endswith(A)]:
        name = f"{module.removeprefix(PREFIX)}.weight"
        if name not in base:  # a checkpoint may have been saved without its outermost module
            if name.partition(".")[2] not in base:
                raise SystemExit(f"The adapter changes {name!r}, which the model does not have.")
            name = name.partition(".")[2]
        a, b = (adapter[module + side].astype("float32") for side in (A, B))
        change = a.T @ b.T if flip else b @ a
        merged[name] = (base[name] + scale * change).astype(base[name].dtype)
    return merged


def main() -> None:
    parser = argparse.ArgumentParser(description="Merge a LoRA adapter into a model.")
    parser.add_argument("model", help="a checkpoint file or folder")
    parser.add_argument("adapter", type=Path)
    parser.add_argument("output")
    args = parser.parse_args()

    config = json.loads((args.adapter / "adapter_config.json").read_text())
    if config.get("rank_pattern") or config.get("alpha_pattern"):
        raise SystemExit("This example takes one rank and one alpha for all the layers.")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    adapter = fa.load(args.adapter / "adapter_model.safetensors")
    merged = merge(fa.load(args.model), adapter, scale, config.get("fan_in_fan_out", False))
    fa.save(merged, args.output, side_files_from=args.model if Path(args.model).is_dir() else None)
    print(f"Merged {len(adapter) // 2} layers into {args.output}.")


if __name__ == "__main__":
    main()
