"""From a forward to a graph of ops."""
