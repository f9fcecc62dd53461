"""Scripts that build the wheels, and test them on platforms that this machine emulates."""
