"""The rules of transformers, PEFT and diffusers: what a config says of its tensors."""
