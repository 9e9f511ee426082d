"""Turns logits into tokens: logits processors first, and then sampling."""
