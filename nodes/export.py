from typing import Any

from comfy_api.latest import io, ui

from ..bridge.exporting import ExportSettings, export_model
from ..bridge.written import lost_exports
from .inputs import CATEGORY, backend_input, precision_input

_MAX_PIXELS, _MAX_ROWS = 16384, 256


def _range_inputs(name: str, limit: int, step: int) -> list[io.Int.Input]:
    return [
        io.Int.Input(
            f"{end}_{name}",
            default=0,
            min=0,
            max=limit,
            step=step,
            optional=True,
            advanced=True,
            tooltip=f"The {word} {name.replace('_', ' ')} that the engine takes. 0 means the same as {name}.",
        )
        for end, word in (("min", "smallest"), ("max", "largest"))
    ]


class AnvilExport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilExport",
            display_name="Export Engine (TensorRT Anvil)",
            category=CATEGORY,
            description="Builds an engine from the model as it is, checks it against PyTorch, and saves it in "
            "models/tensorrt.",
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="LoRAs, merges and ModelSampling nodes before this one are included."),
                io.String.Input(
                    "filename_prefix",
                    default="anvil",
                    tooltip="The start of the file's name, with any subfolders. The model's name and sizes follow it.",
                ),
                *(
                    io.Int.Input(
                        side,
                        default=1024,
                        min=16,
                        max=_MAX_PIXELS,
                        step=8,
                        tooltip=f"The {side} to tune for, in pixels.",
                    )
                    for side in ("width", "height")
                ),
                io.Int.Input(
                    "batch_size",
                    default=1,
                    min=1,
                    max=_MAX_ROWS,
                    tooltip="Rows in one engine call. Any batch runs on any engine. With CFG above 1 an image takes "
                    "two rows, so 2 is fastest; without CFG, 2 would waste one.",
                ),
                io.Int.Input(
                    "frames",
                    default=ExportSettings.frames,
                    min=1,
                    max=1024,
                    optional=True,
                    advanced=True,
                    tooltip="Frames in a clip, for video models.",
                ),
                *_range_inputs("width", _MAX_PIXELS, 8),
                *_range_inputs("height", _MAX_PIXELS, 8),
                *_range_inputs("batch_size", _MAX_ROWS, 1),
                io.Int.Input(
                    "max_prompt_tokens",
                    default=ExportSettings.max_prompt_tokens,
                    min=1,
                    max=16384,
                    optional=True,
                    advanced=True,
                    tooltip="The longest prompt that the engine takes. CLIP uses 77 tokens for each chunk.",
                ),
                io.Boolean.Input(
                    "lora",
                    default=ExportSettings.lora,
                    optional=True,
                    tooltip="Lets LoRAs and merges be applied after the engine, without a rebuild.",
                ),
                io.Boolean.Input(
                    "controlnet",
                    default=ExportSettings.controlnet,
                    optional=True,
                    tooltip="Gives the engine inputs for ControlNet and T2I-Adapter. It still runs without them.",
                ),
                precision_input(exports=True),
                backend_input(),
            ],
            outputs=[
                io.Model.Output(tooltip="The engine, ready to sample with."),
                io.String.Output(display_name="engine_name", tooltip="The file's name, as Load Engine lists it."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        """So that ComfyUI does not answer from its cache with an engine whose file is gone or damaged."""
        return lost_exports()

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        engine, name = export_model(model, ExportSettings(**settings))
        return io.NodeOutput(engine, name, ui=ui.PreviewText(name))
