"""Fold a LoRA adapter into a model, in memory that does not grow with the model.

    python examples/lora.py path/to/model path/to/adapter merged/

The model is a folder or hf://owner/name, and the adapter one that PEFT saved. The same on the
command line is `float-array convert MODEL OUTPUT --lora ADAPTER`.
"""

import argparse

import float_array as fa


def main() -> None:
    parser = argparse.ArgumentParser(description="Fold a LoRA adapter into a model.")
    for name in ("model", "adapter", "output"):
        parser.add_argument(name)
    args = parser.parse_args()

    merged = fa.apply_lora(fa.load(args.model), args.adapter)  # only a recipe: nothing is read
    fa.save(merged, args.output, side_files_from=args.model)  # runs it, a block at a time
    print(f"Wrote {len(merged)} tensors to {args.output}.")


if __name__ == "__main__":
    main()
