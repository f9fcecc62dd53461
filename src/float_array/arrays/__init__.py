"""The protocol, its implementations, dtypes, DLPack and weight maps."""
