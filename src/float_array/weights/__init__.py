"""`WeightMap`, and its support for nested state dicts, tied weights and tensor names."""
