from typing import Any

from comfy_api.latest import io

from ..bridge import folders
from ..bridge.load.loading import load_model
from ..runtime.files import stamp_of
from .files import FileInput, Names
from .inputs import CATEGORY


class AnvilLoad(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilLoad",
            display_name="Load Engine (TensorRT Anvil)",
            category=CATEGORY,
            description="Loads a file from Export Engine as an ordinary model. The stock LoRA nodes work after it.",
            inputs=[
                FileInput(
                    "engine_name", options=Names(folders.engine_names()), tooltip="A bundle in a tensorrt folder."
                ),
                io.Model.Input(
                    "model",
                    optional=True,
                    tooltip="The model that the engine was exported from. Needed only if a LoRA asks for it "
                    "and its file is in no model folder.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The engine, ready to sample with.")],
        )

    @classmethod
    def fingerprint_inputs(cls, engine_name: str | None = None, model: Any = None) -> Any:
        if engine_name is None:
            return None  # linked, so the node that makes the name decides
        return stamp_of(folders.engine_path(engine_name))

    @classmethod
    def execute(cls, engine_name: str, model: Any = None) -> io.NodeOutput:
        return io.NodeOutput(load_model(folders.engine_path(engine_name), model))
