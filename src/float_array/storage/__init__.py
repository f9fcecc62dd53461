"""Where bytes lie. Nothing here knows of tensors."""
