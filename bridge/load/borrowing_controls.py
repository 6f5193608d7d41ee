"""ControlNets that borrow weights from the model they steer, where an engine's layers hold none."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import comfy.controlnet

from ...arch.control import controls_in
from ...export.weights.sources import PREFIX
from ...runtime.errors import UnsupportedError

_EMBEDDERS = ("x_embedder", "y_embedder")


def lend_embedders(model: Any) -> None:
    """SD3.5's ControlNets copy the state dict of one of these layers when sampling starts."""
    for path, layer in model.diffusion_model.named_children():
        if path in _EMBEDDERS:
            layer.register_state_dict_post_hook(functools.partial(_fill_in_values, weakref.ref(model), path))


def _fill_in_values(
    model: Callable[[], Any], path: str, layer: Any, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    patcher = getattr(model(), "current_patcher", None)
    # With a prefix, the whole model is being listed, which must not open its checkpoint.
    if patcher is not None and not prefix:
        state.update(
            {key: patcher.patch_weight_to_device(f"{PREFIX}{path}.{key}", return_weight=True) for key in state}
        )


def refuse_control_loras(conds: Any, use_accelerate: str) -> None:
    if any(isinstance(control, comfy.controlnet.ControlLora) for control in controls_in(conds.values())):
        raise UnsupportedError(
            "A Control-LoRA runs on the model's own PyTorch weights, which an engine does not have. "
            f"Use a full ControlNet, or {use_accelerate}."
        )
