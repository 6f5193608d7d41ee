"""TensorRT, TensorRT-RTX and ONNX Runtime behind one interface."""
