"""A clean copy of a network, on `meta`, that borrows its weights.

Nothing that ComfyUI or another pack has done to the live module can reach a trace through it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import comfy.ops
import torch

from ..arch.base import Network
from ..runtime.errors import UnsupportedError

META = torch.device("meta")
Blueprint = dict[str, tuple[type, dict[str, Any]]]

# A meta model holds no data, but a large one takes a second to make.
_meta_models: dict[tuple[type, str], Network] = {}


def _plain(name: str, **changes: Any) -> Any:
    """PyTorch's layer, with what ComfyUI's adds to it: networks call those helpers, and fetch weights through them."""
    own, comfys = getattr(torch.nn, name), getattr(comfy.ops.disable_weight_init, name)
    added = {key: value for key, value in vars(comfys).items() if not hasattr(own, key)}
    return type(
        name, (own, comfy.ops.CastWeightBiasOp), {**added, "weight_function": (), "bias_function": (), **changes}
    )


def _embed(layer: torch.nn.Embedding, ids: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.nn.Embedding.forward(layer, ids).to(out_dtype)


class PlainOps:
    """Stands in for comfy.ops, whose layers cast, offload, and under dynamic VRAM start without weights."""

    Linear, Conv1d, Conv2d, Conv3d = map(_plain, ("Linear", "Conv1d", "Conv2d", "Conv3d"))
    ConvTranspose1d, ConvTranspose2d = map(_plain, ("ConvTranspose1d", "ConvTranspose2d"))
    BatchNorm2d, GroupNorm, LayerNorm = map(_plain, ("BatchNorm2d", "GroupNorm", "LayerNorm"))
    RMSNorm, Embedding = _plain("RMSNorm", bias=None), _plain("Embedding", bias=None, forward=_embed)

    @classmethod
    def conv_nd(cls, dims: int, *args: Any, **kwargs: Any) -> torch.nn.Module:
        return getattr(cls, f"Conv{dims}d")(*args, **kwargs)


def make_meta_model(network_class: type, config: Mapping[str, Any], dtype: torch.dtype) -> Network:
    settings = {**config, "dtype": dtype}
    key = (network_class, repr(sorted(settings.items())))
    if key not in _meta_models:
        try:
            with torch.inference_mode(False):
                _meta_models[key] = (
                    network_class(**settings, device=META, operations=PlainOps).eval().requires_grad_(False)
                )
        except Exception as error:
            raise UnsupportedError(
                f"A {network_class.__name__} cannot be rebuilt from its configuration for tracing: {error!r}."
            ) from error
    return _meta_models[key]


def block_matrices(meta_model: Network) -> dict[str, torch.Tensor]:
    """The linear layers' weights in a transformer's repeated blocks."""
    stacks = [name for name, child in meta_model.named_children() if isinstance(child, torch.nn.ModuleList)]
    return {
        f"{name}.weight": module.weight
        for name, module in meta_model.named_modules()
        if isinstance(module, torch.nn.Linear) and name.partition(".")[0] in stacks
    }


def weights_of(network: Network) -> dict[str, torch.Tensor]:
    """By state-dict name, including the buffers that `state_dict()` leaves out."""
    return {
        **dict(network.named_parameters(remove_duplicate=False)),
        **dict(network.named_buffers(remove_duplicate=False)),
    }


def blueprint_of(meta_model: Network) -> Blueprint:
    """Each module's class and plain settings, and None for each setting or weight that it goes without."""
    return {
        name: (type(module), {**settings_of(module), **dict.fromkeys(_left_empty(module))})
        for name, module in meta_model.named_modules(remove_duplicate=False)
    }


def settings_of(module: torch.nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if is_setting(key, value)}


def _left_empty(module: torch.nn.Module) -> list[str]:
    tables = (vars(module), module._parameters, module._buffers)
    return [key for table in tables for key, value in table.items() if value is None and not _is_bookkeeping(key)]


def _is_bookkeeping(key: str) -> bool:
    return key.startswith(("_", "comfy_")) or key == "training"


def is_setting(key: str, value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return not _is_bookkeeping(key) and all(isinstance(item, bool | int | float | str) for item in items)


class _Lending(dict[str, Any]):
    def __init__(self, own: Mapping[str, Any], prefix: str, lend: Callable[[str], torch.Tensor]) -> None:
        super().__init__(own)
        self._prefix, self._lend = prefix, lend

    def __getitem__(self, name: str) -> torch.Tensor | None:
        return None if super().__getitem__(name) is None else self._lend(self._prefix + name)


@contextlib.contextmanager
def borrowing(meta_model: Network, lend: Callable[[str], torch.Tensor]) -> Iterator[None]:
    """Fetch each weight when a layer reads it, so that only one layer's weights need to exist at a time."""
    tables = [
        (vars(module), table, vars(module)[table], f"{name}." if name else "")
        for name, module in meta_model.named_modules()
        for table in ("_parameters", "_buffers")
        if vars(module)[table]
    ]
    try:
        for attributes, table, own, prefix in tables:
            attributes[table] = _Lending(own, prefix, lend)
        yield
    finally:
        for attributes, table, own, _ in tables:
            # What has been put in or taken out meanwhile stays so, and can still be noticed.
            current, attributes[table] = dict(attributes[table].items()), own
            own.clear()
            own.update(current)
