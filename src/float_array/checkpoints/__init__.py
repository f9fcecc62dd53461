"""File formats, loading and saving, and work on whole checkpoints."""
