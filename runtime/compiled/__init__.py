"""Runs a compiled module: engines, with PyTorch between them."""
