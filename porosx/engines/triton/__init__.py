"""An engine of fused kernels written in Triton, which `autotune` tries on float16 and bfloat16 graphs."""
