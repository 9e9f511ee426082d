"""Starts processes and wires their parts together: the supervisor, local and Ray workers, and ranks."""
