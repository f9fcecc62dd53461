"""Saving one checkpoint from all the ranks of a torch process group."""
