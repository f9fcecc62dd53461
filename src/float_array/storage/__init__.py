"""Files and the stores that hold them. This layer deals in bytes, and knows nothing of tensors."""
