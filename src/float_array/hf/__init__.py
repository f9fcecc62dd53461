"""The conventions of the Hugging Face libraries: how a model's config relates to its tensors."""
