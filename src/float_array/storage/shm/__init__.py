"""Shared-memory segments, and how they are passed to other processes."""
