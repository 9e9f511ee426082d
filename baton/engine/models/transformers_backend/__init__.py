"""The transformers back end, which runs a model's own `transformers` code on Baton's attention and matmul kernels."""
