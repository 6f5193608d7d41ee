"""Changes to an ONNX graph that only TensorRT needs."""

from collections.abc import Collection, Mapping

import torch


def for_tensorrt(graph: bytes, constants: Mapping[str, torch.Tensor]) -> bytes:
    """Constants become initializers without data, and attention may run unfused if it must."""
    import onnx

    model = onnx.load_from_string(graph)
    inputs = list(model.graph.input)
    del model.graph.input[:]
    for value in inputs:
        if value.name in constants:
            dims = constants[value.name].shape
            model.graph.initializer.add(name=value.name, data_type=value.type.tensor_type.elem_type, dims=dims)
        else:
            model.graph.input.append(value)
    for node in model.graph.node:
        if node.op_type == "Attention":
            node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))
    return bytes(model.SerializeToString())


def has_convolution_inputs(graph: bytes, constants: Collection[str]) -> bool:
    """Whether it has filters that are inputs, which an engine copies into its own layout."""
    import onnx

    parsed = onnx.load_from_string(graph).graph
    inputs = {value.name for value in parsed.input}.difference(constants)
    return any(node.op_type == "Conv" and node.input[1] in inputs for node in parsed.node)


def has_fp8(graph: bytes) -> bool:
    import onnx

    constants = onnx.load_from_string(graph).graph.initializer
    return any(each.data_type == onnx.TensorProto.FLOAT8E4M3FN for each in constants)  # a zero point
