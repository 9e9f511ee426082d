"""Durable jobs, which outlive both their connection and their router."""
