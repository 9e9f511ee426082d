"""The memory behind the paged KV cache: its tensors, its size, and staging for transfers."""
