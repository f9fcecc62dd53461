"""Merging a LoRA adapter into its base model."""

from float_array.models.lora.apply import apply_lora

# Stored pickles refer to the function by this module's name.
__all__ = ["apply_lora"]
