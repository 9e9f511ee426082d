"""Continuous batching and prefix caching: the scheduler, sequences, the block pool and beam search, with no torch."""
