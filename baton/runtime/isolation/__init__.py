"""Tenant isolation: the threads and sandboxes for work whose cost a client chooses, so that it harms nobody else."""
