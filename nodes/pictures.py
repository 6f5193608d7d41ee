from typing import Any

from comfy_api.latest import io

from ..bridge.pictures.interpolator import accelerate_interpolator
from .inputs import CATEGORY, backend_input, choice, on_unsupported_input

_InterpolationModel = io.Custom("INTERP_MODEL")


class AnvilAccelerateUpscaler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilAccelerateUpscaler",
            display_name="Accelerate Upscale Model (TensorRT Anvil)",
            category=CATEGORY,
            description="Runs an upscale model on TensorRT, at any picture size. The first picture builds engines, "
            "which then serve every model of the same architecture.",
            not_idempotent=True,  # the model reports to this node
            inputs=[
                io.UpscaleModel.Input("upscale_model", tooltip="Any model from Load Upscale Model."),
                backend_input(),
                on_unsupported_input(),
                choice(
                    "precision",
                    ["auto", "fp16", "fp32"],  # bf16 cannot even hold a picture to within one level
                    "auto computes in fp16 if the picture stays within 1/255 of ComfyUI's, and otherwise in fp32. "
                    "fp16 skips that check.",
                ),
            ],
            outputs=[io.UpscaleModel.Output(tooltip="The same model, accelerated.")],
        )

    @classmethod
    def execute(cls, upscale_model: Any, **settings: str) -> io.NodeOutput:
        from ..bridge.pictures.upscaler import accelerate_upscaler  # ComfyUI also starts without spandrel

        return io.NodeOutput(accelerate_upscaler(upscale_model, **settings))


class AnvilAccelerateInterpolator(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilAccelerateInterpolator",
            display_name="Accelerate Frame Interpolation (TensorRT Anvil)",
            category=CATEGORY,
            description="Runs RIFE or FILM on TensorRT. The first clip of each size builds engines.",
            not_idempotent=True,  # the model reports to this node
            inputs=[
                _InterpolationModel.Input("interp_model", tooltip="From Load Frame Interpolation Model."),
                backend_input(),
                on_unsupported_input(),
            ],
            outputs=[_InterpolationModel.Output(tooltip="The same model, for Run Frame Interpolation Model.")],
        )

    @classmethod
    def execute(cls, interp_model: Any, **settings: str) -> io.NodeOutput:
        return io.NodeOutput(accelerate_interpolator(interp_model, **settings))
