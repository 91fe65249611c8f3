"""The CUDA driver: private streams, graphs, copies inside them, parallel branches and timing."""
