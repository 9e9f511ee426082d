"""Builds a model from a checkpoint, and checks the checkpoints of weight updates."""
