"""CUDA through the driver API: private streams, graphs, copy kernels, parallel branches and timing."""
