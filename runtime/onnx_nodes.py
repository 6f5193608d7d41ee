"""What the passes over an ONNX graph share."""

from collections.abc import Iterable
from typing import Any


def replace_nodes(graph: Any, nodes: Iterable[Any]) -> None:
    """They are copied first, as some may be the graph's own."""
    copies = [type(node).FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
