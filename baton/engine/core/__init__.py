"""Continuous batching and prefix caching: the scheduler, sequences and the block pool. It has no torch."""
