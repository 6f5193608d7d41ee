"""ComfyUI-TensorRT-Anvil: the same picture as PyTorch, sooner, or a message that says why not."""

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported here, so that `runtime` can be used without ComfyUI.
    from .bridge.routes import register_routes
    from .nodes import AnvilExtension

    register_routes()
    return AnvilExtension()
