"""Sizes the pools from what the workers measure."""
