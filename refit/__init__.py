"""From a set of patches to changed weights to an engine, and back."""
