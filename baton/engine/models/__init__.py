"""Model architectures, written against the kernel interface."""
