"""Turns one call of a module into subgraphs for engines, holes for PyTorch, and guards."""
