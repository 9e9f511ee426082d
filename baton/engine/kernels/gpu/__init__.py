"""The GPU back end. All of it but FlashInfer and CUDA's graphs also runs on a CPU, under Triton's interpreter."""
