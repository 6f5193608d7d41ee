"""The earlier packs' nodes, as deprecated aliases."""

import sys

from comfy_api.latest import io

from .legacy_export import DynamicConversion, ReforgeExporter, StaticConversion
from .legacy_load import OriginalLoader, ReforgeLoader

_ALIASES = {
    "STATIC_TRT_MODEL_CONVERSION": StaticConversion,
    "DYNAMIC_TRT_MODEL_CONVERSION": DynamicConversion,
    "TensorRTLoader": OriginalLoader,
    "TensorRTExporterNode": ReforgeExporter,
    "TensorRTLoaderNode": ReforgeLoader,
}


def legacy_nodes() -> list[type[io.ComfyNode]]:
    """Those whose id is free. A pack that ComfyUI loads after this one replaces them by itself.

    None has a display name, because ComfyUI would keep that for the node that replaces it.
    """
    taken = getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {})
    return [alias for node_id, alias in _ALIASES.items() if taken.get(node_id, alias) is alias]
