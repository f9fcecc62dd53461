"""Operations on whole models: cast, compare, digest, merge, apply LoRA and dequantize."""
