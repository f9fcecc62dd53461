"""The memory and the arrays of other libraries, as sources."""
