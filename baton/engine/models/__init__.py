"""The models, written against the kernel interface: a native Llama-family decoder, and the transformers back end."""
