"""Weight quantization: the int8, int4, FP8 and MXFP4 formats, and their conversions."""
