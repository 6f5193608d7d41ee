"""From a graph of ops to subgraphs in ONNX, and to their plans."""
