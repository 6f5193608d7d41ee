from typing import Any

from comfy_api.latest import io

from ..bridge.accelerate.accelerator import ANY, ERROR, EXACT, PYTORCH, accelerate
from .inputs import CATEGORY, backend_input, choice, precision_input


class AnvilAccelerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilAccelerate",
            display_name="Accelerate Model (TensorRT Anvil)",
            category=CATEGORY,
            description="Runs the model on TensorRT with its own weights. The first run builds an engine, which "
            "then serves every checkpoint and LoRA of the same architecture.",
            # Or ComfyUI's cache would answer with another workflow's MODEL, which reports to another node.
            not_idempotent=True,
            inputs=[
                io.Model.Input("model", tooltip="Any model. LoRAs and patches may come before or after this node."),
                backend_input(),
                choice(
                    "on_unsupported",
                    [PYTORCH, ERROR],
                    "For a call with a patch that the engine does not contain: run it in PyTorch and say so, or stop.",
                ),
                choice(
                    "shapes",
                    [ANY, EXACT],
                    f"{ANY}: one engine for all sizes up to 2048 pixels (1280 for video). "
                    f"{EXACT}: one for each size and batch.",
                ),
                precision_input(),
            ],
            outputs=[io.Model.Output(tooltip="The same model, accelerated.")],
        )

    @classmethod
    def execute(cls, model: Any, **settings: str) -> io.NodeOutput:
        return io.NodeOutput(accelerate(model, **settings))
