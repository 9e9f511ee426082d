"""The reasons for dropping a job that an engine gives and a router recognizes."""

NOT_FINITE = "the model's logits are not finite"
"""The model is the cause, so it is no fault of the client's, and another worker would fail in the same way."""
