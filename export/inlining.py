"""Puts each kind of block's graph in the place of its placeholders."""

from collections.abc import Mapping
from typing import Any

from .blocks import DOMAIN

WEIGHT = "weight/"  # before the names of a block's weights, in its own graph


def with_blocks(network: Any, blocks: Mapping[str, Any]) -> Any:
    """All are ONNX models. Each placeholder's weights become inputs, under their names in the whole network."""
    import onnx
    import onnx.inliner

    if not blocks:
        return network
    graph, shared = network.graph, {}
    for kind, block in blocks.items():
        # A function has no initializers, so they are handed to it.
        own = [tensor.name for tensor in block.graph.initializer]
        shared[kind] = [f"{kind}/{name}" for name in own]
        for tensor, name in zip(block.graph.initializer, shared[kind], strict=True):
            graph.initializer.add().CopyFrom(tensor)
            graph.initializer[-1].name = name
        inputs, outputs = ([value.name for value in values] for values in (block.graph.input, block.graph.output))
        network.functions.append(
            onnx.helper.make_function(DOMAIN, kind, inputs + own, outputs, block.graph.node, block.opset_import)
        )
    declared = {value.name for value in graph.input}
    for node in (node for node in graph.node if node.domain == DOMAIN):
        path = node.attribute.pop().s.decode()
        for weight in blocks[node.op_type].graph.input[len(node.input) :]:
            node.input.append(name := f"{path}.{weight.name.removeprefix(WEIGHT)}")
            if name not in declared:
                declared.add(name)
                graph.input.add(name=name, type=weight.type)
        node.input.extend(shared[node.op_type])
    whole = onnx.inliner.inline_local_functions(network)
    opsets = {each.domain: each.version for model in (network, *blocks.values()) for each in model.opset_import}
    del whole.opset_import[:], opsets[DOMAIN]
    whole.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
    return whole
