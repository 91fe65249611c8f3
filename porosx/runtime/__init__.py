"""Serving: guard each call, lease a slot, and replay CUDA graphs."""
