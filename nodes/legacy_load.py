"""The earlier packs' loaders."""

from typing import Any

from comfy_api.latest import io

from ..bridge import folders
from ..compat.kinds import ORIGINAL_TYPES, REFORGE_TYPES, kind_named
from ..compat.loading import file_names, load_file, type_by_name
from ..runtime.errors import AnvilError
from ..runtime.files import stamp_of
from .inputs import CATEGORY

_DESCRIPTION = "Runs workflows that were saved with {}. For new ones, use Load Engine (TensorRT Anvil)."
_FILE_TOOLTIP = "An engine in a tensorrt folder, from this pack or an earlier one."
_TYPE_TOOLTIP = "The model that an earlier pack's file was made from. This pack's files record their own."
_OUTPUT_TOOLTIP = "The engine, ready to sample with."


class _ListedChoice(io.Combo.Input):
    """Has its options in the place of its type, as V1 nodes do. SwarmUI reads its list of engines from there."""

    def get_io_type(self) -> tuple[str, ...]:
        return tuple(self.options)  # ComfyUI hashes a V3 input's type


def _validate(setting: str, name: str | None, model_type: str | None) -> bool | str:
    """Unlike ComfyUI's check, this takes either slash and either pack's types. A linked input is None."""
    try:
        if name is not None:
            folders.engine_path(str(name), setting)
        if model_type is not None:
            kind_named(str(model_type))
    except AnvilError as error:
        return str(error)
    return True


def _fingerprint(name: str | None) -> Any:
    return None if name is None else stamp_of(folders.engine_path(name))


class OriginalLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TensorRTLoader",
            category=CATEGORY,
            description=_DESCRIPTION.format("ComfyUI_TensorRT"),
            is_deprecated=True,
            inputs=[
                _ListedChoice("unet_name", options=file_names(), tooltip=_FILE_TOOLTIP),
                _ListedChoice("model_type", options=list(ORIGINAL_TYPES), tooltip=_TYPE_TOOLTIP),
            ],
            outputs=[io.Model.Output(tooltip=_OUTPUT_TOOLTIP)],
        )

    @classmethod
    def validate_inputs(cls, input_types: Any, unet_name: str | None = None, model_type: str | None = None) -> Any:
        # Taking `input_types` turns off ComfyUI's check of links, which cannot read a tuple.
        return _validate("unet_name", unet_name, model_type)

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, model_type: str | None = None) -> Any:
        return _fingerprint(unet_name)

    @classmethod
    def execute(cls, unet_name: str, model_type: str) -> io.NodeOutput:
        return io.NodeOutput(load_file(folders.engine_path(unet_name, "unet_name"), model_type))


class ReforgeLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        by_name = " A type at the end of the file's name, as in '.SDXL.engine', comes first."
        return io.Schema(
            node_id="TensorRTLoaderNode",
            category=CATEGORY,
            description=_DESCRIPTION.format("ComfyUI-TensorRT-Reforge"),
            is_output_node=True,
            is_deprecated=True,
            inputs=[
                io.Combo.Input("model_path", options=file_names(), tooltip=_FILE_TOOLTIP),
                io.Combo.Input("model_type", list(REFORGE_TYPES), default="SDXL", tooltip=_TYPE_TOOLTIP + by_name),
            ],
            outputs=[io.Model.Output("engine", display_name="MODEL", tooltip=_OUTPUT_TOOLTIP)],
        )

    @classmethod
    def validate_inputs(cls, model_path: str | None = None, model_type: str | None = None) -> bool | str:
        return _validate("model_path", model_path, model_type)

    @classmethod
    def fingerprint_inputs(cls, model_path: str | None = None, model_type: str | None = None) -> Any:
        return _fingerprint(model_path)

    @classmethod
    def execute(cls, model_path: str, model_type: str) -> io.NodeOutput:
        path = folders.engine_path(model_path, "model_path")
        return io.NodeOutput(load_file(path, type_by_name(path, model_type)))
