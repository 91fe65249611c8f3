"""The TorchScript frontend: straight-line subgraphs become FX graphs, and the rest stays in TorchScript."""
