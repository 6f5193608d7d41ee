"""The ModelPatcher of an engine: ComfyUI's memory manager loads and unloads the plan, and patches become refits."""

import logging
import math
from typing import Any, NoReturn

import comfy.model_patcher
import torch
from comfy.patcher_extension import CallbacksMP

from ...export.resources import reserved_vram
from ...export.weights.sources import PREFIX, WeightPatcher
from ...runtime.errors import UnsupportedError
from .. import unsupported
from ..feedback import Status, current_node, log
from .managed_engine import ManagedEngine

_MISFITS = "anvil misfits"  # the nodes whose weights are all for another model


class EnginePatcher(comfy.model_patcher.ModelPatcher):
    @property
    def engine(self) -> ManagedEngine:
        engine: ManagedEngine = self.model.anvil_engine
        return engine

    def model_size(self) -> int:
        return self.engine.size_bytes

    def loaded_size(self) -> int:
        return self.engine.loaded_bytes

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, force_patch_weights: bool = False
    ) -> int:
        before = self.loaded_size()
        try:
            with self.engine.status.failing():
                self._refuse_what_is_not_contained()
                self.unpatch_model(unpatch_weights=False)
                self.patch_model(device_to, lowvram_model_memory=max(before + extra_memory, 1) if extra_memory else 0)
        except BaseException:
            # ComfyUI does not list a model whose load failed, so nothing else would free it.
            self.detach()
            raise
        return self.loaded_size() - before

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, force_patch_weights: bool = False
    ) -> int:
        return 0  # ComfyUI then unloads all of it

    def load(
        self, device_to: torch.device | None = None, lowvram_model_memory: float = 0, *others: Any, **named: Any
    ) -> None:
        device = device_to or self.load_device
        if self.engine.load(self.model.diffusion_model, device, lowvram_model_memory or math.inf):
            self.model.current_weight_patches_uuid = None
        self.engine.runner.reserved_bytes = reserved_vram()
        self._apply_patches(device)
        self._move_the_rest(device)
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device, 0, False, True)

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(None, unpatch_weights=False)
        if unpatch_weights:
            self.engine.unload()
            self.model.current_weight_patches_uuid = None
            self._move_the_rest(device_to or self.offload_device)

    def pre_run(self) -> None:
        self._refuse_what_is_not_contained()
        super().pre_run()
        with self.engine.status.record() as record:
            record.notes.update(dict.fromkeys(map(_misfit, self.get_attachment(_MISFITS) or ()), True))
        self.engine.refuse(self.engine.watch.changes(self.model.diffusion_model))

    def cleanup(self) -> None:
        super().cleanup()
        self.engine.release()

    def add_patches(
        self, patches: dict[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0
    ) -> list[Any]:
        keys = (key if isinstance(key, str) else key[0] for key in patches)
        if offered := [key for key in keys if key.startswith(PREFIX)]:
            with self.engine.status.failing():
                self.engine.require_patchable(offered)
        else:
            log(_misfit(node := Status(current_node())), logging.WARNING)
            self.set_attachments(_MISFITS, (*(self.get_attachment(_MISFITS) or ()), node))
        accepted: list[Any] = super().add_patches(patches, strength_patch, strength_model)
        return accepted

    def patch_hooks(self, hooks: Any) -> None:
        self.engine.refuse(unsupported.in_hooks(self, hooks))
        self.current_hooks = hooks

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, torch.Tensor]:
        """With real values, for LoraSave and difference ControlNets.

        As under dynamic VRAM, loading patches only the layers that cannot patch themselves at each call.
        """
        state = self._base_state(filter_prefix)
        if self.model.current_weight_patches_uuid == self.patches_uuid:
            layers = dict(self.model.diffusion_model.named_modules(prefix=PREFIX[:-1], remove_duplicate=False))
            for key in state.keys() & self.patches.keys():
                layer = layers.get(key.rpartition(".")[0])
                if layer is not None and not hasattr(layer, "comfy_cast_weights"):
                    state[key] = self._patched(key, state[key], self.load_device)
        return state

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        return {
            key: [(weight, _as_it_is), *self.patches.get(key, ())]
            for key, weight in self._base_state(filter_prefix).items()
        }

    def patch_weight_to_device(
        self,
        key: str,
        device_to: torch.device | None = None,
        inplace_update: bool = False,
        return_weight: bool = False,
        **others: Any,
    ) -> Any:
        if not (return_weight and key.startswith(PREFIX)):
            return super().patch_weight_to_device(key, device_to, inplace_update, return_weight, **others)
        (base,) = self.engine.base_weights([key.removeprefix(PREFIX)]).values()
        return self._patched(key, base, device_to or self.offload_device)

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "An engine cannot be saved as a checkpoint. Connect the original model to the save node."
        )

    def _base_state(self, filter_prefix: str | None) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = super().model_state_dict(filter_prefix)
        weights = self.engine.base_weights(key.removeprefix(PREFIX) for key in state if key.startswith(PREFIX))
        return {**state, **{PREFIX + name: weight for name, weight in weights.items()}}

    def _patched(self, key: str, base: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A copy, as `base` may be the bundle's or the source model's own memory."""
        return WeightPatcher(device).patched(key.removeprefix(PREFIX), base.clone(), self.patches.get(key, ()))

    def _apply_patches(self, device: torch.device) -> None:
        if self.model.current_weight_patches_uuid != self.patches_uuid:
            self.model.current_weight_patches_uuid = None
            self.engine.apply(self.patches, device)
            self.model.current_weight_patches_uuid = self.patches_uuid

    def _refuse_what_is_not_contained(self) -> None:
        found = list(unsupported.in_patcher(self))
        if self.object_patches.get("manual_cast_dtype") not in (None, self.model_dtype()):
            found.append(f"the compute dtype {self.object_patches['manual_cast_dtype']} (it has {self.model_dtype()})")
        self.engine.refuse([*found, *unsupported.in_model_options(self, self.engine.architecture)])

    def _move_the_rest(self, device: torch.device) -> None:
        """The noise schedule and other small modules. The network's weights are on `meta`."""
        for name, module in self.model.named_children():
            if name != "diffusion_model":
                module.to(device)
        self.model.device = device
        self.model.model_loaded_weight_memory = self.loaded_size()


def _misfit(node: Status) -> str:
    return f"None of the weights from {node.title('this LoRA')} are for the engine's model."


def _as_it_is(weight: torch.Tensor, **options: Any) -> torch.Tensor:
    return weight
