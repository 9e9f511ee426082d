"""Follows the grammars of a worker's jobs, in sandboxes."""
