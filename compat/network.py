"""What ComfyUI's model object has as its `diffusion_model` when the network is a legacy plan."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from comfy.ldm.anima.model import Anima
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

from ..runtime.splitter import Call
from .plan import TextAdapter


class LegacyNetwork(torch.nn.Module):
    preprocess_text_embeds = Anima.preprocess_text_embeds

    def __init__(
        self,
        run: Callable[[Call], torch.Tensor],
        weights: Callable[[], Mapping[str, torch.Tensor]],
        dtype: torch.dtype,
        patch_size: int,
        llm_adapter: TextAdapter | None,
    ) -> None:
        super().__init__()
        self._run, self._weights = run, weights
        self.dtype, self.patch_size, self.llm_adapter = dtype, patch_size, llm_adapter

    def forward(self, x: torch.Tensor, timestep: torch.Tensor, **arguments: Any) -> Any:
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, arguments.get("transformer_options", {}))
        return WrapperExecutor.new_class_executor(self._forward, self, wrappers).execute(x, timestep, **arguments)

    def _forward(self, x: torch.Tensor, timestep: torch.Tensor, **arguments: Any) -> torch.Tensor:
        given = {name: value for name, value in arguments.items() if value is not None}
        return self._run({"x": x, "timestep": timestep, **given})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Every kind of LoRA and merge starts here. With no names to match, each would do nothing and say nothing,
        # so where the engine takes no patches, `_weights` raises.
        destination.update({prefix + name: weight for name, weight in self._weights().items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"An earlier pack's engine has no '{name}', as it shows none of its layers. Remove the node that asks "
                "for it, or use AnvilAccelerate on the checkpoint in place of the engine's loader."
            ) from None
