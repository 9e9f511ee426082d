"""Saves a worker's KV blocks to the tiers below its pool, and loads them back before a job is admitted."""
