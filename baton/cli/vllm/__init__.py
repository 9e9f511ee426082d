"""Takes the flags of `vllm serve`. `table.py` says what becomes of each one."""
