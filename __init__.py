"""ComfyUI-TensorRT-Anvil: the same picture as PyTorch, sooner, or a message that says why not."""

from typing import Any


async def comfy_entrypoint() -> Any:
    # Imported here, so that `runtime` can be used without ComfyUI.
    from .nodes import AnvilExtension

    return AnvilExtension()
