"""Where responses are kept, so that any router can answer for them."""
