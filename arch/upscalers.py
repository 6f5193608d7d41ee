"""A copy of one of spandrel's networks that computes in another dtype, and whose forward changes nothing."""

import copy
import types
from typing import Any

import torch
from torch import nn


def converted(module: Any, dtype: torch.dtype) -> Any:
    """It shares hooks and plain attributes with `module`, which ComfyUI hangs its own tables on."""

    def like(tensor: Any) -> Any:
        if tensor is None:
            return None
        return tensor.detach().to("cpu", dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    if hasattr(module, "drop_prob"):  # it does nothing here, but each block has another number, and so another trace
        return nn.Identity()
    if folds := hasattr(module, "update_params") and hasattr(module, "eval_conv"):  # as SPAN does, at each call
        module.update_params()
    made = copy.copy(module)
    loose = {name: vars(made).pop(name) for name, each in vars(module).items() if isinstance(each, torch.Tensor)}
    made._modules = {name: None if each is None else converted(each, dtype) for name, each in module._modules.items()}
    made._buffers = {name: like(each) for name, each in {**module._buffers, **loose}.items()}
    made._parameters = {
        name: None if each is None else nn.Parameter(like(each), False) for name, each in module._parameters.items()
    }
    if folds:
        made.update_params = types.MethodType(_folded_already, made)
    if type(module) is nn.GroupNorm and module.affine:
        made.__class__ = _GroupNorm
    if hasattr(module, "calculate_mask"):
        made.calculate_mask = types.MethodType(_mask_beside_the_weights, made)
        made.register_buffer("like_the_weights", torch.empty(1, dtype=dtype), persistent=False)
    return made


def _folded_already(self: Any) -> None:
    pass


class _GroupNorm(nn.GroupNorm):
    """PyTorch's kernel gives each group to one of the GPU's processors, and RealPLKSR has four groups."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def mean(values: torch.Tensor) -> torch.Tensor:
            by_group = values.mean(tuple(range(2, x.ndim))).view(x.shape[0], self.num_groups, -1)
            return by_group.mean(2, keepdim=True).expand_as(by_group).reshape(x.shape[0], *by_channel)

        by_channel = (-1, *[1] * (x.ndim - 2))
        centred = x.float() - mean(x.float())
        scale = torch.rsqrt(mean(centred * centred) + self.eps) * self.weight.view(by_channel)
        return (centred * scale + self.bias.view(by_channel)).to(x.dtype)


def _mask_beside_the_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Window attention's masks are otherwise made on the CPU and in fp32, by each block at each call."""
    like = self.like_the_weights
    with like.device:
        masks = self.__class__.calculate_mask(self, *args, **kwargs)
    return masks.to(like) if isinstance(masks, torch.Tensor) else tuple(each.to(like) for each in masks)
