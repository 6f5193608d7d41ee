"""ComfyUI's own reserve makes VRAM short."""

import contextlib

import comfy.model_management as memory
import pytest

from comfyui_tensorrt_anvil.bridge.load import bundle_engine


@contextlib.contextmanager
def no_vram_to_spare():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "EXTRA_RESERVED_VRAM", 2**50)
        patch.setattr(bundle_engine, "_WAVERING_BYTES", 0)  # a narrow model is smaller than that
        yield
