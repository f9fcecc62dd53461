"""Dequantization. To support another quantization scheme, add a decoder to `schemes.py`."""
