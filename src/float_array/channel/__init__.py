"""Channels: numbered versions of weights, which one process publishes and others follow."""
