"""The channel backend that keeps versions as numbered folders in a store."""
