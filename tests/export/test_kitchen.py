"""comfy_kitchen's fused ops in a graph. `run.py test` runs these again on a newer comfy_kitchen."""

import comfy.quant_ops  # noqa: F401
import onnx
import onnxruntime
import pytest
import torch

from comfyui_tensorrt_anvil.export.trace.decompositions import Decompositions, onnx_forms

ROWS, HEADS, WIDTH = 2, 3, 16
OPS = sorted(name for name in torch.ops.comfy_kitchen if "rope" in name or "adaln" in name)


class Calling(torch.nn.Module):
    """With whichever of its inputs the op's own signature names."""

    def __init__(self, name):
        super().__init__()
        self.op = getattr(torch.ops.comfy_kitchen, name)

    def call(self, q, k, table, scale):
        q, k = q * 2, k * 2  # as a network's are, these are results and not inputs
        known = {"x": q, "q": q, "xq": q, "k": k, "xk": k, "freqs_cis": table, "q_scale": scale, "k_scale": -scale}
        known |= {"scale": scale, "shift": scale / 2, "eps": 1e-6}
        result = self.op(*(known[each.name] for each in self.op.default._schema.arguments if each.name in known))
        return torch.cat((q, k) if result is None else result if isinstance(result, tuple) else (result,))

    def forward(self, *inputs):
        with Decompositions():
            return self.call(*inputs)


def inputs_for(tokens):
    q, k = torch.randn(2, ROWS, HEADS, tokens, WIDTH).unbind()
    return q.clone(), k.clone(), torch.randn(1, 1, tokens, WIDTH // 2, 2, 2), torch.randn(WIDTH)


def test_the_ops_that_comfyuis_networks_call_are_among_them():
    assert {"adaln", "rms_adaln", "apply_rope", "apply_rope_split_half", "rms_rope_split_half", "rms_rope_"} <= set(OPS)


@pytest.mark.parametrize("name", OPS)
def test_an_op_exports_for_any_length_without_a_scatter_and_gives_kitchens_result(name):
    module, tokens = Calling(name).eval(), {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, inputs_for(7), dynamic_shapes=((tokens, tokens, tokens, {}),), strict=False)
    exported = torch.onnx.export(program, opset_version=23, custom_translation_table=onnx_forms(), verbose=False)
    graph = exported.model_proto
    assert not [node.op_type for node in graph.graph.node if "Scatter" in node.op_type]
    onnx.checker.check_model(graph)
    session, inputs = onnxruntime.InferenceSession(graph.SerializeToString()), inputs_for(11)
    (actual,) = session.run(
        None, {it.name: given.numpy() for it, given in zip(session.get_inputs(), inputs, strict=True)}
    )
    torch.testing.assert_close(torch.from_numpy(actual), module.call(*inputs))
