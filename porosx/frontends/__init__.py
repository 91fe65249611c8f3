"""The ways in: `compile`, `explain`, `save`, `load`, `Model` and the torch.compile backend."""
