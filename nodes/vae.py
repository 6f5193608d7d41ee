from typing import Any

from comfy_api.latest import io, ui

from ..bridge import folders
from ..bridge.vae.choosing import TILE_CHOICES
from ..bridge.vae.jobs import PYTORCH, TARGETS, accelerate_vae, export_vae, load_vae, vae_engine_names
from ..bridge.written import lost_exports
from ..runtime.backends.choice import AUTO
from ..runtime.bundle.vae import VAE_SUFFIXES
from ..runtime.files import stamp_of
from ..runtime.vae.layout import DIRECTIONS, MOST_FRAMES
from .files import FileInput, Names
from .inputs import CATEGORY, backend_input, choice


def _vae_input(tooltip: str = "The VAE of SeedVR2, SD1.5, SDXL, SD3, Flux, Anima or Qwen-Image.") -> io.Vae.Input:
    return io.Vae.Input("vae", tooltip=tooltip)


def _target_and_tile() -> list[io.Combo.Input]:
    return [
        choice("target", list(TARGETS), "Which half of the VAE gets an engine.", advanced=False),
        choice(
            "tile",
            list(TILE_CHOICES),
            f"In pixels. Tiles save VRAM and change the picture a little. {AUTO} gives ComfyUI's own result.",
            advanced=False,
        ),
    ]


class AnvilAccelerateVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilAccelerateVAE",
            display_name="Accelerate VAE (TensorRT Anvil)",
            category=CATEGORY,
            description="Runs any VAE on TensorRT where that is faster. The first encode and decode build engines.",
            not_idempotent=True,  # the VAE reports to this node
            inputs=[_vae_input("Any VAE, for pictures or clips."), *_target_and_tile(), backend_input()],
            outputs=[io.Vae.Output(tooltip="The same VAE, accelerated.")],
        )

    @classmethod
    def execute(cls, vae: Any, **settings: str) -> io.NodeOutput:
        return io.NodeOutput(accelerate_vae(vae, **settings))


class AnvilExportVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnvilExportVAE",
            display_name="Export VAE Engines (TensorRT Anvil)",
            category=CATEGORY,
            description="Builds a VAE's engines ahead of use, checks them against PyTorch and saves them.",
            is_output_node=True,
            inputs=[
                _vae_input(),
                io.String.Input(
                    "filename_prefix",
                    default="anvil",
                    tooltip="The start of the files' names in models/tensorrt. It may hold a folder. With `frames`, "
                    "files have their published names, and only the folder counts.",
                ),
                *_target_and_tile(),
                io.Int.Input(
                    "frames",
                    default=0,
                    min=0,
                    max=MOST_FRAMES,
                    optional=True,
                    advanced=True,
                    tooltip="0 takes any length, with no join. For SeedVR2, 4n+1 writes a plan for that length alone, "
                    "like the published .rtxplan files.",
                ),
                backend_input(),
            ],
            outputs=[io.String.Output(display_name="engine_names", tooltip="A line for each file, for the loader.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return lost_exports()

    @classmethod
    def execute(cls, vae: Any, **settings: Any) -> io.NodeOutput:
        names = "\n".join(export_vae(vae, **settings))
        return io.NodeOutput(names, ui=ui.PreviewText(names))


class AnvilLoadVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        halves = [
            FileInput(
                direction,
                Names([AUTO, PYTORCH, *vae_engine_names(direction)]),
                default=AUTO,
                optional=True,
                tooltip=f"The {direction}'s engine. {AUTO} takes one in the tensorrt folders with ComfyUI's result.",
            )
            for direction in DIRECTIONS
        ]
        return io.Schema(
            node_id="AnvilLoadVAE",
            display_name="Load VAE Engines (TensorRT Anvil)",
            category=CATEGORY,
            description="Runs the VAE on engines from Export VAE Engines, or on SeedVR2's published .rtxplan files.",
            not_idempotent=True,  # the VAE reports to this node
            inputs=[_vae_input(), *halves],
            outputs=[io.Vae.Output(tooltip="The same VAE, on its engines.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return tuple((name, stamp_of(folders.engine_path(name))) for name in folders.engine_names(VAE_SUFFIXES))

    @classmethod
    def execute(cls, vae: Any, **settings: str) -> io.NodeOutput:
        return io.NodeOutput(load_vae(vae, **settings))
