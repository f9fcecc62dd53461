"""Every call that differs by operating system. Nothing else in the package makes one."""
