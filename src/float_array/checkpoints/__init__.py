"""Loading and saving checkpoints: single files, sharded checkpoints and model folders."""
