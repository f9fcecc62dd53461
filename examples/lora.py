"""Merge a LoRA adapter into a model, without holding the model in memory.

    python examples/lora.py path/to/model path/to/adapter merged/

The model is a folder or hf://owner/name, and the adapter is a folder that PEFT saved. The
equivalent command is `float-array convert MODEL OUTPUT --lora ADAPTER`.
"""

import argparse

import float_array as fa


def main() -> None:
    parser = argparse.ArgumentParser(description="Fold a LoRA adapter into a model.")
    for name in ("model", "adapter", "output"):
        parser.add_argument(name)
    args = parser.parse_args()

    merged = fa.apply_lora(fa.load(args.model), args.adapter)  # lazy: nothing is computed yet
    fa.save(merged, args.output, side_files_from=args.model)  # computes one block at a time
    print(f"Wrote {len(merged)} tensors to {args.output}.")


if __name__ == "__main__":
    main()
