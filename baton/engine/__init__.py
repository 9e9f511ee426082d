"""Scheduler, block pool, sampler, models and kernels."""
