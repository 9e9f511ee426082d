"""The kernel interface and its back ends."""
