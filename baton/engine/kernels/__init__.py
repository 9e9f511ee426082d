"""The kernel interface (interface.py) and its back ends: C++ for CPUs, Triton and FlashInfer for GPUs, plain torch."""
