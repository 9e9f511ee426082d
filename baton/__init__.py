"""Baton, a disaggregated LLM serving cluster."""
