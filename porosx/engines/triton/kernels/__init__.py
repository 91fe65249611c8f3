"""The kernels, each with the code that lays out its operands and offers its tile sizes."""
