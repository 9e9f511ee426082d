"""Runs scheduled steps on the model, and owns the memory of the weights and the KV cache."""
