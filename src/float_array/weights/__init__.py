"""`WeightMap`, and the nested state dicts, tied weights and names that it handles."""
