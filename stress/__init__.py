"""Long runs that look for faults. Each module has `run(count, seed)` and `FULL_COUNT`."""
