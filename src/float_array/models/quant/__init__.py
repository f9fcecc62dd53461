"""Dequantizing the weights of quantized models."""
