"""The delta format, which stores only the bits that changed since the previous version."""
