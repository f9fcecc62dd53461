"""Sources that wrap the arrays and buffers of other libraries, without a copy where possible."""
