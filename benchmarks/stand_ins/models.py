"""Network configurations: at full size for benchmarks, and narrow for tests."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Model:
    config_class: str  # in comfy.supported_models
    full: dict[str, Any]
    narrowed: dict[str, Any]
    pixels: int = 1024  # the side that the real model is made for

    @property
    def narrow(self) -> dict[str, Any]:
        return {**self.full, **self.narrowed}


_UNET = {
    "use_checkpoint": False,
    "image_size": 32,
    "use_spatial_transformer": True,
    "legacy": False,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "adm_in_channels": None,
    "use_temporal_attention": False,
    "use_temporal_resblock": False,
}
_SD15 = {
    **_UNET,
    "channel_mult": [1, 2, 4, 4],
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [1, 1, 1, 1, 1, 1, 0, 0],
    "transformer_depth_output": [1] * 9 + [0] * 3,
    "transformer_depth_middle": 1,
    "use_linear_in_transformer": False,
    "context_dim": 768,
}
_NARROW_SD15 = {
    "model_channels": 128,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 0],
    "transformer_depth_output": [1, 0, 0, 0],
    "context_dim": 64,
}
_SDXL = {
    **_UNET,
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    "transformer_depth_middle": 10,
    "use_linear_in_transformer": True,
    "context_dim": 2048,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
}
_NARROW_SDXL = {
    "model_channels": 64,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [0, 2],
    "transformer_depth_output": [0, 0, 0, 0],
    "transformer_depth_middle": 1,
    "context_dim": 96,
    "adm_in_channels": 1568,
}
_FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "hidden_size": 3072,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "mlp_ratio": 4.0,
    "context_in_dim": 4096,
    "vec_in_dim": 768,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "txt_ids_dims": [],
    "qkv_bias": True,
    "guidance_embed": True,
}
_NARROW_FLUX = {
    "hidden_size": 256,
    "num_heads": 2,
    "depth": 2,
    "depth_single_blocks": 2,
    "context_in_dim": 64,
    "vec_in_dim": 32,
}

MODELS = {
    "sd15": Model("SD15", _SD15, _NARROW_SD15, pixels=512),
    "sdxl": Model("SDXL", _SDXL, _NARROW_SDXL),
    "flux": Model("Flux", _FLUX, _NARROW_FLUX),
}
