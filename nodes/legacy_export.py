"""The earlier packs' export nodes. Saved workflows store widgets by position, so inputs keep those packs' order."""

from typing import Any

from comfy_api.latest import io

from ..bridge.written import lost_exports
from ..compat.exporting import Range, Request, export_as_original, export_as_reforge, model_names
from .inputs import CATEGORY

# What each is, its default, and its least and greatest value and step in ComfyUI_TensorRT.
_AXES = {
    "batch_size": ("number of rows in one engine call", 1, 1, 100, 1),
    "height": ("height in pixels", 512, 256, 4096, 64),
    "width": ("width in pixels", 512, 256, 4096, 64),
    "context": ("prompt length, in the text encoder's chunks", 1, 1, 128, 1),
}
_ENDS = {"min": "The smallest {}.", "opt": "The {} to tune for.", "max": "The largest {}."}
_PREFIX_TOOLTIP = "A folder under output, and the start of the file's name. The loaders list output/tensorrt."
_FRAMES_TOOLTIP = "Frames in a clip. Only video models read it."


def _tooltip(axis: str, end: str) -> str:
    any_prompt = " Every engine takes 1 to at least 1024 tokens." if axis == "context" else ""
    return _ENDS[end].format(_AXES[axis][0]) + any_prompt


def _schema(node_id: str, pack: str, inputs: list[io.Input]) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        category=CATEGORY,
        description=f"Runs workflows that were saved with {pack}. For new ones, use Export Engine (TensorRT Anvil).",
        is_output_node=True,
        is_deprecated=True,
        inputs=inputs,
    )


def _conversion_schema(node_id: str, prefix: str, ends: tuple[str, ...]) -> io.Schema:
    inputs = [
        io.Model.Input("model", tooltip="LoRAs, merges and ModelSampling nodes before this one are included."),
        io.String.Input("filename_prefix", default=prefix, tooltip=_PREFIX_TOOLTIP),
        *(
            io.Int.Input(f"{axis}_{end}", default=default, min=low, max=high, step=step, tooltip=_tooltip(axis, end))
            for axis, (_, default, low, high, step) in _AXES.items()
            for end in ends
        ),
        io.Int.Input("num_video_frames", default=14, min=0, max=1000, step=1, tooltip=_FRAMES_TOOLTIP),
    ]
    return _schema(node_id, "ComfyUI_TensorRT", inputs)


def _request(inputs: dict[str, Any], name: str, context: str) -> Request:
    """`name` is the pattern of an input's name."""
    ranges = (
        Range.around(*(inputs.get(name.format(axis=axis, end=end), 0) for end in _ENDS))
        for axis in ("batch_size", "width", "height", context)
    )
    batch, width, height, prompt = ranges
    return Request(inputs["filename_prefix"], batch, width, height, prompt, inputs["num_video_frames"])


class _Exporter(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return lost_exports()


class StaticConversion(_Exporter):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _conversion_schema("STATIC_TRT_MODEL_CONVERSION", "tensorrt/ComfyUI_STAT", ("opt",))

    @classmethod
    def execute(cls, model: Any, **inputs: Any) -> io.NodeOutput:
        export_as_original(model, _request(inputs, "{axis}_{end}", "context"), static=True)
        return io.NodeOutput()


class DynamicConversion(_Exporter):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _conversion_schema("DYNAMIC_TRT_MODEL_CONVERSION", "tensorrt/ComfyUI_DYN", tuple(_ENDS))

    @classmethod
    def execute(cls, model: Any, **inputs: Any) -> io.NodeOutput:
        export_as_original(model, _request(inputs, "{axis}_{end}", "context"), static=False)
        return io.NodeOutput()


class ReforgeExporter(_Exporter):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def number(end: str, name: str) -> io.Int.Input:
            axis = name.removesuffix("_mult")
            if end == "opt":
                return io.Int.Input(f"opt_{name}", default=_AXES[axis][1], min=1, tooltip=_tooltip(axis, end))
            tooltip = f"{_tooltip(axis, end)} 0 means the same as opt_{name}."
            return io.Int.Input(f"{end}_{name}", default=0, min=0, tooltip=tooltip)

        inputs = [
            io.Combo.Input("model_name", options=model_names(), tooltip="A file in checkpoints or diffusion_models."),
            *(number("opt", name) for name in ("width", "height", "batch_size")),
            io.Boolean.Input("enable_lora", default=False, tooltip="Lets LoRAs be applied after the loader."),
            number("opt", "context_mult"),
            io.Int.Input("num_video_frames", default=1, min=1, tooltip=_FRAMES_TOOLTIP),
            io.String.Input("filename_prefix", default="tensorrt/", tooltip=_PREFIX_TOOLTIP),
            *(
                number(end, name)
                for name in ("width", "height", "batch_size", "context_mult")
                for end in ("min", "max")
            ),
        ]
        return _schema("TensorRTExporterNode", "ComfyUI-TensorRT-Reforge", inputs)

    @classmethod
    def execute(cls, model_name: str, enable_lora: bool, **inputs: Any) -> io.NodeOutput:
        export_as_reforge(model_name, _request(inputs, "{end}_{axis}", "context_mult"), enable_lora)
        return io.NodeOutput()
