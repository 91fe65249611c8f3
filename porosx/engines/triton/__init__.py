"""An engine of fused kernels written in Triton, for float16 and bfloat16 graphs."""
