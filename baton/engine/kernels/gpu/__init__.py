"""The GPU back end: paged attention, CUDA graphs, LoRA, FP8 and sampling.

All of it except FlashInfer and CUDA graph capture also runs on a CPU, under Triton's interpreter.
"""
