"""Network to ONNX, ONNX to engine, check against PyTorch, write."""
