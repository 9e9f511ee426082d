"""Measurements of Baton's speed and size."""
