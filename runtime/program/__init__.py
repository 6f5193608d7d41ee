"""Runs a partitioned graph: engines, with PyTorch between them."""
