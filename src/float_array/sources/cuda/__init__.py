"""CUDA tensors as sources, and the streams on which they are copied."""
