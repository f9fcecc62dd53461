"""PyTorch's file formats, read and written without importing torch."""
