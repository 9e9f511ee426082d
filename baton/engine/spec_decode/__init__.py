"""Speculative decoding: proposes the draft tokens that a step verifies."""
