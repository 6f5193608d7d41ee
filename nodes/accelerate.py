from typing import Any

from comfy_api.latest import io

from ..bridge.accelerate.accelerator import ANY, EXACT, accelerate
from .inputs import CATEGORY, backend_input, choice, on_unsupported_input, precision_input


class AnvilAccelerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilAccelerate",
            display_name="Accelerate Model (TensorRT Anvil)",
            category=CATEGORY,
            description="Runs the model's blocks on TensorRT where that is faster, with its own weights in any format. "
            "The first run builds engines, which then serve every checkpoint and LoRA of the same architecture.",
            # Or ComfyUI's cache would answer with another workflow's MODEL, which reports to another node.
            not_idempotent=True,
            inputs=[
                io.Model.Input("model", tooltip="Any model. LoRAs and patches may come before or after this node."),
                backend_input(),
                on_unsupported_input(),
                choice(
                    "shapes",
                    [ANY, EXACT],
                    f"{ANY}: the same engines for all sizes. {EXACT}: new ones for each size and batch.",
                ),
                precision_input(),
            ],
            outputs=[io.Model.Output(tooltip="The same model, accelerated.")],
        )

    @classmethod
    def execute(cls, model: Any, **settings: str) -> io.NodeOutput:
        return io.NodeOutput(accelerate(model, **settings))
