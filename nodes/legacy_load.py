"""The earlier packs' loaders."""

from typing import Any

from comfy_api.latest import io

from ..bridge import folders
from ..compat.kinds import ORIGINAL_TYPES, REFORGE_TYPES, kind_named
from ..compat.loading import file_names, load_file, type_by_name
from ..runtime.files import stamp_of
from .files import FileInput, Names
from .inputs import CATEGORY

_DESCRIPTION = "Runs workflows that were saved with {}. For new ones, use Load Engine (TensorRT Anvil)."
_FILE_TOOLTIP = "An engine in a tensorrt folder, from this pack or an earlier one."
_TYPE_TOOLTIP = "The model that an earlier pack's file was made from. This pack's files record their own."
_OUTPUT_TOOLTIP = "The engine, ready to sample with."


class _NamesAsType(Names):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))  # ComfyUI hashes a V3 input's type

    def __ne__(self, linked: object) -> bool:
        """Any link is taken."""
        return False


class _ListedChoice(io.Combo.Input):
    """Has its options in the place of its type, as V1 nodes do. SwarmUI reads its list of engines from there."""

    def get_io_type(self) -> Any:
        return self.options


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
                _ListedChoice("unet_name", options=_NamesAsType(file_names()), tooltip=_FILE_TOOLTIP),
                _ListedChoice("model_type", options=_NamesAsType(ORIGINAL_TYPES, kind_named), tooltip=_TYPE_TOOLTIP),
            ],
            outputs=[io.Model.Output(tooltip=_OUTPUT_TOOLTIP)],
        )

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
                FileInput("model_path", options=Names(file_names()), tooltip=_FILE_TOOLTIP),
                FileInput(
                    "model_type", Names(REFORGE_TYPES, kind_named), default="SDXL", tooltip=_TYPE_TOOLTIP + by_name
                ),
            ],
            outputs=[io.Model.Output("engine", display_name="MODEL", tooltip=_OUTPUT_TOOLTIP)],
        )

    @classmethod
    def fingerprint_inputs(cls, model_path: str | None = None, model_type: str | None = None) -> Any:
        return _fingerprint(model_path)

    @classmethod
    def execute(cls, model_path: str, model_type: str) -> io.NodeOutput:
        path = folders.engine_path(model_path, "model_path")
        return io.NodeOutput(load_file(path, type_by_name(path, model_type)))
