"""The node schemas. Ids, input names, their order and their defaults never change once released."""

from comfy_api.latest import ComfyExtension, io

from .accelerate import AnvilAccelerate
from .export import AnvilExport
from .load import AnvilLoad


class AnvilExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [AnvilAccelerate, AnvilExport, AnvilLoad]
