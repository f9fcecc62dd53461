"""The channel backend that keeps versions in shared memory."""
