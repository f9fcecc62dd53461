"""Quantized weights. A scheme is one module here, and one row of the table in `schemes.py`."""
