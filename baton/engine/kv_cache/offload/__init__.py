"""The tiers that keep KV blocks after the pool has evicted them: host memory, and a folder on a disk."""
