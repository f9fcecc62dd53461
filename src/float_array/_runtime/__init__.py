"""Concurrency for the higher layers: futures, thread pools, cancellation, fork and exit."""
