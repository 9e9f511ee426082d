"""Loads a server through its OpenAI-compatible API."""
