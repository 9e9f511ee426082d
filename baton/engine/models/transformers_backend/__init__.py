"""Models that run their own `transformers` code, on Baton's attention and matrix kernels."""
