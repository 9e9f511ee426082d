"""The hardware that an engine runs on: CPU cores, host memory, GPUs and the CUDA runtime."""
