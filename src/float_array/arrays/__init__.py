"""The public array classes. Each wraps a `Source`, which supplies the values."""
