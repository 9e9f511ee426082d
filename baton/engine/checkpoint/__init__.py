"""Finds a checkpoint, and reads its config, tokenizer and chat template."""
