"""Reasons for failing a job that the engine gives and the router recognizes."""

NOT_FINITE = "the model's logits are not finite"
"""The logits have a NaN or an infinity. The client is not at fault, and another worker would fail in the same way."""
