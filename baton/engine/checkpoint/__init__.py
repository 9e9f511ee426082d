"""Finds or downloads a checkpoint, and reads its config, weights, tokenizer and chat template."""
