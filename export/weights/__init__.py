"""A MODEL's weights, as an engine takes them."""
