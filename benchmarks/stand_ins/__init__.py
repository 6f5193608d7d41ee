"""A node pack for the demo's server. It stands in for text encoders, and lets the stock loaders read narrow models."""

from typing import Any

import comfy.supported_models
import torch

from .models import MODELS


def random_conditioning(model: Any, seed: int, tokens: int) -> list[list[Any]]:
    config = model.model.model_config.unet_config
    generator = torch.Generator().manual_seed(seed)
    width = config.get("context_dim") or config["context_in_dim"]
    # What a prompt's tokens have in common survives attention's averaging, so prompts differ visibly.
    context = torch.randn(1, 1, width, generator=generator) + torch.randn(1, tokens, width, generator=generator)
    extras = {}
    if config.get("adm_in_channels"):
        extras["pooled_output"] = torch.randn(1, config["adm_in_channels"] - 6 * 256, generator=generator)
    elif config.get("vec_in_dim"):
        extras["pooled_output"] = torch.randn(1, config["vec_in_dim"], generator=generator)
    return [[context, extras]]


class RandomConditioning:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "seed": ("INT", {}), "tokens": ("INT", {"max": 16384})}}

    def execute(self, model: Any, seed: int, tokens: int) -> tuple[Any]:
        return (random_conditioning(model, seed, tokens),)


class _NarrowConfig:
    """ComfyUI knows a UNet by its width. This entry in its list hands a narrow one to the real configuration class."""

    def __init__(self, config_class: Any, expected: dict[str, Any]) -> None:
        self.__name__ = self.__qualname__ = f"Narrow{config_class.__name__}"
        self._config_class, self._expected = config_class, expected

    def matches(self, unet_config: dict[str, Any], *checkpoint: Any, **prefix: Any) -> bool:
        return all(unet_config.get(key) == value for key, value in self._expected.items())

    def __call__(self, unet_config: dict[str, Any]) -> Any:
        return self._config_class(unet_config)


for _model in MODELS.values():
    _class = getattr(comfy.supported_models, _model.config_class)
    _expected = {key: _model.narrow.get(key) for key in _class.unet_config}
    if _expected != _class.unet_config:
        comfy.supported_models.models.append(_NarrowConfig(_class, _expected))

NODE_CLASS_MAPPINGS = {"RandomConditioning": RandomConditioning}
