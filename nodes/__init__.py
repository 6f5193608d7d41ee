"""The node schemas. Ids, input names, their order and their defaults never change once released."""

from comfy_api.latest import ComfyExtension, io

from .accelerate import AnvilAccelerate
from .export import AnvilExport
from .legacy import legacy_nodes
from .load import AnvilLoad
from .pictures import AnvilAccelerateInterpolator, AnvilAccelerateUpscaler
from .vae import AnvilAccelerateVAE, AnvilExportVAE, AnvilLoadVAE


class AnvilExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            AnvilAccelerate, AnvilExport, AnvilLoad, AnvilAccelerateVAE, AnvilExportVAE, AnvilLoadVAE,
            AnvilAccelerateUpscaler, AnvilAccelerateInterpolator, *legacy_nodes(),
        ]  # fmt: skip
