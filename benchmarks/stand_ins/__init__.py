"""A node pack for the demo's server. It stands in for text encoders, and lets the stock loaders read narrow models."""

from typing import Any

import comfy.supported_models
import torch

from .models import MODELS

_CONTEXT_WIDTHS = (
    "context_dim", "context_in_dim", "in_features", "cond_seq_dim", "crossattn_emb_channels", "text_dim",
    "joint_attention_dim", "cap_feat_dim", "caption_channels",
)  # fmt: skip
_DEFAULT_WIDTHS = {"QwenImage": 3584, "SeedVR2": 5120}


def _context_width(config: dict[str, Any], kind: str) -> int:
    if kind == "Krea2":
        return config["txtlayers"] * config["txtdim"]
    if kind == "LTXAV":
        return config["cross_attention_dim"] + config["audio_cross_attention_dim"]
    if kind == "HiDream":
        return config["caption_channels"][0]
    widths = {**config, **config.get("context_embedder_config", {}).get("params", {})}
    return next((widths[key] for key in _CONTEXT_WIDTHS if key in widths), _DEFAULT_WIDTHS.get(kind, 4096))


def random_conditioning(model: Any, seed: int, tokens: int) -> list[list[Any]]:
    config, kind = model.model.model_config.unet_config, type(model.model).__name__
    generator = torch.Generator().manual_seed(seed)
    width = _context_width(config, kind)
    # What a prompt's tokens have in common survives attention's averaging, so prompts differ visibly.
    context = torch.randn(1, 1, width, generator=generator) + torch.randn(1, tokens, width, generator=generator)
    # The UNets append embeddings of the image's size to the pooled vector.
    appended = {"SD3": 0, "SDXLRefiner": 5 * 256}.get(kind, 6 * 256)
    pooled = config.get("vec_in_dim") or config.get("text_emb_dim") or (config.get("adm_in_channels") or 0) - appended
    extras: dict[str, Any] = {"pooled_output": torch.randn(1, pooled, generator=generator)} if pooled > 0 else {}
    if kind == "Anima":
        extras.update(t5xxl_ids=torch.randint(32000, (tokens,), generator=generator), t5xxl_weights=torch.ones(tokens))
    if kind == "HiDream":
        layers = torch.randn(1, max(config["llama_layers"]) + 1, 1, width, generator=generator)
        extras["conditioning_llama3"] = context[:, None] + layers
    if kind == "HunyuanVideo15":
        extras["pooled_output"] = None
    if kind == "LTXAV":
        extras["unprocessed_ltxav_embeds"] = True
    return [[context, extras]]


class RandomConditioning:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "seed": ("INT", {}), "tokens": ("INT", {"max": 16384})}}

    def execute(self, model: Any, seed: int, tokens: int) -> tuple[Any]:
        return (random_conditioning(model, seed, tokens),)


class _MarkedConfig:
    """ComfyUI knows most models by their width or metadata. This entry in its list knows one by a key in its file."""

    def __init__(self, marker: str, config_class: str, config: dict[str, Any]) -> None:
        self.__name__ = self.__qualname__ = marker
        self._config_class, self._config = config_class, config

    def matches(self, unet_config: dict[str, Any], state_dict: Any = None, unet_key_prefix: str = "") -> bool:
        return state_dict is not None and unet_key_prefix + self.__name__ in state_dict

    def __call__(self, detected: dict[str, Any]) -> Any:
        return getattr(comfy.supported_models, self._config_class)({**detected, **self._config})


comfy.supported_models.models[:0] = [
    *(_MarkedConfig(f"narrow_{kind}", model.config_class, model.narrow) for kind, model in MODELS.items()),
    *(
        _MarkedConfig(f"full_{kind}", model.config_class, model.full)
        for kind, model in MODELS.items()
        if not model.detectable
    ),
]

NODE_CLASS_MAPPINGS = {"RandomConditioning": RandomConditioning}
