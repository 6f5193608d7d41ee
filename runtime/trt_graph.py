"""Changes to an ONNX graph that only TensorRT needs."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from .onnx_nodes import replace_nodes

_FIRST_AXIS = "anvil/first_axis"


def for_tensorrt(graph: bytes, constants: Mapping[str, torch.Tensor]) -> bytes:
    """Constants become initializers without data, products change form, and attention may run unfused if it must."""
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
    nodes = [each for node in model.graph.node for each in _without_gemm(node)]
    nodes = _without_transposed_inputs(nodes, {value.name for value in model.graph.input})
    replace_nodes(model.graph, nodes)
    model.graph.initializer.append(onnx.helper.make_tensor(_FIRST_AXIS, onnx.TensorProto.INT64, [1], [0]))
    for node in model.graph.node:
        if node.op_type == "Attention":
            node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))
    return bytes(model.SerializeToString())


def copies_filters(graph: bytes, constants: Collection[str]) -> bool:
    """Whether it has filters that are inputs, which an engine copies into its own layout."""
    import onnx

    parsed = onnx.load_from_string(graph).graph
    inputs = {value.name for value in parsed.input}.difference(constants)
    return any(node.op_type == "Conv" and node.input[1] in inputs for node in parsed.node)


def has_fp8(graph: bytes) -> bool:
    import onnx

    return any(node.op_type == "DequantizeLinear" for node in onnx.load_from_string(graph).graph.node)


def _without_transposed_inputs(nodes: list[Any], inputs: Collection[str]) -> list[Any]:
    """For a batch of one, TensorRT-RTX would copy every such matrix at every call. An Einsum reads it in place."""
    from onnx import helper

    matrices = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "Transpose"
        and node.input[0] in inputs
        and [each.ints for each in node.attribute] == [[1, 0]]
    }
    return [
        helper.make_node("Einsum", [node.input[0], matrices[node.input[1]]], node.output, equation="...k,nk->...n")
        if node.op_type == "MatMul" and node.input[1] in matrices
        else node
        for node in nodes
    ]


def _without_gemm(node: Any) -> list[Any]:
    """After a call with one row, TensorRT-RTX 1.4 computes only the first row of a Gemm. A batched MatMul is safe."""
    from onnx import helper

    settings = (
        {each.name: helper.get_attribute_value(each) for each in node.attribute} if node.op_type == "Gemm" else None
    )
    if settings is None or settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        return [node]
    (rows, matrix, *bias), name = node.input, node.output[0]
    nodes = [helper.make_node("Unsqueeze", [rows, _FIRST_AXIS], [f"{name}/batch"])]
    if settings.get("transB"):
        nodes.append(helper.make_node("Transpose", [matrix], [matrix := f"{name}/matrix"], perm=[1, 0]))
    nodes.append(helper.make_node("MatMul", [f"{name}/batch", matrix], [f"{name}/product"]))
    if any(bias):
        nodes.append(helper.make_node("Add", [f"{name}/product", *bias], [f"{name}/sum"]))
    return [*nodes, helper.make_node("Squeeze", [nodes[-1].output[0], _FIRST_AXIS], [name])]
