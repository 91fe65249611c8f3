"""The Triton kernels, each with the fused op that lays out its operands and lists its tile sizes."""
