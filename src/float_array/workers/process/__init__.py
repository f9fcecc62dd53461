"""Running calls on process pools, with arrays passed through shared memory."""
