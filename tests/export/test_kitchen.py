"""comfy_kitchen's fused ops in a graph. `run.py test` runs these again on a newer comfy_kitchen."""

import comfy.quant_ops  # noqa: F401
import pytest
import torch

from support.graphs import runner_for

ROWS, HEADS, WIDTH = 2, 3, 16
OPS = sorted(name for name in torch.ops.comfy_kitchen if "rope" in name or "adaln" in name)


class Calling(torch.nn.Module):
    """With whichever of its inputs the op's own signature names."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, q, k, table, scale):
        q, k = q * 2, k * 2  # as a network's are, these are results and not inputs
        known = {"x": q, "q": q, "xq": q, "k": k, "xk": k, "freqs_cis": table, "q_scale": scale, "k_scale": -scale}
        known |= {"scale": scale, "shift": scale / 2, "eps": 1e-6}
        op = getattr(torch.ops.comfy_kitchen, self.name)
        result = op(*(known[each.name] for each in op.default._schema.arguments if each.name in known))
        return torch.cat((q, k) if result is None else result if isinstance(result, tuple) else (result,))


def inputs_for(tokens):
    q, k = torch.randn(2, ROWS, HEADS, tokens, WIDTH).unbind()
    return {"q": q, "k": k, "table": torch.randn(1, 1, tokens, WIDTH // 2, 2, 2), "scale": torch.randn(WIDTH)}


def test_the_ops_that_comfyuis_networks_call_are_among_them():
    assert {"adaln", "rms_adaln", "apply_rope", "apply_rope_split_half", "rms_rope_split_half", "rms_rope_"} <= set(OPS)


@pytest.mark.parametrize("name", OPS)
def test_an_op_exports_for_any_length_and_gives_kitchens_result(name):
    module, inputs = Calling(name), inputs_for(13)
    with runner_for(module, inputs_for, "onnxruntime") as runner:
        torch.testing.assert_close(runner.run(inputs), module(**inputs))
