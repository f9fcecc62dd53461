"""Folding a LoRA adapter into its base model."""
