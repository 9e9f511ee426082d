"""Structured output (guided decoding): llguidance computes each job's token mask, in sandboxed processes."""
