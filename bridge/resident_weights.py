"""ComfyUI's own patched weights on the device, held still for as long as an engine reads them."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import comfy.ops
import torch

from ..arch.base import Network
from ..export.weights import reshaped
from ..runtime.dtypes import dtype_name
from ..runtime.errors import UnsupportedError
from .obstacles import refuse
from .paged_weights import Pages, Span
from .tampering import WEIGHT_FUNCTIONS

_BINDABLE = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)
_ALIGNMENT = 256  # TensorRT's, for any input


class NotResidentError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__(
            "The model's weights are not all in VRAM, or are patched on the fly, and an engine reads them in place. "
            "Free some VRAM, or use a smaller model."
        )


class ResidentWeights:
    def __init__(self, model: Any, network: Network, layout: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """`layout` has the names and shapes that the model's configuration calls for."""
        self.tensors: dict[str, torch.Tensor] = {}
        self._device, self._dtype = device, model.get_dtype_inference()
        self.patches = model.current_weight_patches_uuid
        self._pinned: dict[torch.nn.Module, Span] = {}
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._owners: list[dict[str, Any]] = []
        self._pages = Pages(())
        try:
            for name, expected in layout.items():
                weight = self.tensors[name] = self._hold(network, name)
                if weight.shape != expected.shape:
                    raise reshaped(name, expected.shape, weight.shape)
            self._addresses = self._current_addresses()
            self._pages = Pages(self._pinned.values())
            if not self._pages.pin():
                raise NotResidentError
        except BaseException:
            self.release()
            raise
        finally:
            while self._pinned:
                space, address, size = self._pinned.popitem()[1]
                space.unpin(address, size)

    def start_call(self, model: Any) -> bool:
        """False once ComfyUI has moved, evicted, replaced or repatched any of them. Making them starts a call too."""
        try:
            addresses = self._current_addresses()
        except (KeyError, TypeError):  # one has been deleted, or set to None
            return False
        return model.current_weight_patches_uuid == self.patches and addresses == self._addresses and self._pages.pin()

    def are_patched_on_the_fly(self) -> bool:
        """That leaves their memory valid, so it may be asked while the GPU works."""
        return _have_functions(self._owners)

    def end_call(self) -> None:
        self._pages.unpin()

    def release(self) -> None:
        self._pages.close()
        self.tensors = {}

    def _current_addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, map(operator.getitem, self._tables, self._keys)))

    def _hold(self, network: Network, name: str) -> torch.Tensor:
        path, _, key = name.rpartition(".")
        try:
            module = network.get_submodule(path)
            weight = getattr(module, key)
        except AttributeError:
            weight = None
        if weight is None:  # in the middle of a sampler, this comes before the modules are compared
            refuse([f"the removal of '{name}'"])
        if type(weight) not in (torch.Tensor, torch.nn.Parameter) or type(weight.detach()) is not torch.Tensor:
            raise _packed(name, type(weight).__name__)
        if _have_functions([vars(module)]):
            raise NotResidentError
        if key != "bias":
            self._owners.append(vars(module))
        if key in ("weight", "bias") and hasattr(module, "_v") and weight.device != self._device:
            weight = self._pin(module, key)
        else:
            registered = module._parameters if key in module._parameters else module._buffers
            self._tables.append(registered if key in registered else vars(module))
            self._keys.append(key)
        if weight.dtype not in _BINDABLE:
            raise _packed(name, dtype_name(weight.dtype))
        if weight.device != self._device:
            raise NotResidentError
        if not weight.is_contiguous() or (weight.is_cuda and weight.data_ptr() % _ALIGNMENT):
            raise UnsupportedError(
                f"'{name}' is not laid out as an engine needs it. Start ComfyUI without --force-channels-last."
            )
        # An alias keeps this memory alive even if ComfyUI points the parameter elsewhere.
        return weight.detach()

    def _pin(self, module: Any, key: str) -> torch.Tensor:
        """The patched copy under dynamic VRAM, kept from eviction while the other weights are fetched."""
        from comfy_aimdo import model_vbar

        if module not in self._pinned:
            # ComfyUI uploads and patches the weights, and pins them until the uncast.
            cast = comfy.ops.cast_bias_weight(module, dtype=self._dtype, device=self._device, offloadable=True)
            try:
                signature = None if module._v_signature is None else model_vbar.vbar_fault(module._v)
                if signature is not None:
                    self._pinned[module] = module._v
            finally:
                comfy.ops.uncast_bias_weight(module, *cast)
            if not model_vbar.vbar_signature_compare(signature, module._v_signature):
                raise NotResidentError
        weight: torch.Tensor = getattr(module, f"_v_{key}")
        return weight


def _have_functions(modules: list[dict[str, Any]]) -> bool:
    """An offloaded layer is patched on the fly, so its stored weight is not the one that it computes with."""
    return any(any(map(dict.get, modules, itertools.repeat(key))) for key in WEIGHT_FUNCTIONS)


def _packed(name: str, form: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{name}' is stored as {form}, which an engine cannot read in place. "
        "Set `precision` to fp8, load the model in 16 bits, or use AnvilExport, which converts it."
    )
