"""What lies beneath every layer: the default thread pool, and continuations without recursion."""
