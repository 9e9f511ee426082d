"""Embeddings, and the rerank and score routes of vLLM."""
