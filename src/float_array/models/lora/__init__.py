"""Folding a LoRA adapter into its base model."""

from float_array.models.lora.apply import apply_lora

__all__ = ["apply_lora"]
