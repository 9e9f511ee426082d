"""Tensor parallelism: the group of ranks, and the shard of the model that each rank holds."""
