"""A VAE's engines as a model that ComfyUI's memory manager loads and unloads."""

import threading
import weakref
from typing import Any

import comfy.model_patcher
import torch

from ...export.resources import within_memory
from ...runtime.bundle.vae import VaeFile
from ...runtime.engine import Backend
from ...runtime.errors import BackendError
from ...runtime.vae.runner import VaeRunner

# An engine runs one call at a time, and ComfyUI's memory manager and its own VAEs are not thread-safe either.
one_at_a_time = threading.RLock()


class VaeEngine(torch.nn.Module):
    """ComfyUI's log names what it loads by this class."""


class VaeRunnerPatcher(comfy.model_patcher.ModelPatcher):
    def __init__(self, file: VaeFile, backend: Backend, latent_scale: float) -> None:
        super().__init__(VaeEngine(), backend.device, torch.device("cpu"), file.size_bytes)
        self.file, self.backend, self._latent_scale = file, backend, latent_scale
        self._loaded: list[VaeRunner] = []
        weakref.finalize(self, _close, self._loaded).atexit = False

    @property
    def runner(self) -> VaeRunner:
        return self._loaded[0]

    def loaded_size(self) -> int:
        return self.file.size_bytes if self._loaded else 0

    def partially_load(self, device_to: torch.device, *limits: Any, **named_limits: Any) -> int:
        """Engines are loaded whole or not at all."""
        file = self.file
        with one_at_a_time, within_memory(f"loading {file.path.name}", "use the VAE without this node"):
            if self._loaded:
                return 0
            try:
                self._loaded.append(VaeRunner(file.layout, file.plans(), self.backend, file.key, self._latent_scale))
            except BackendError as error:
                origin = "" if file.manifest is None else f", which was built with {file.manifest.built_with}"
                raise BackendError(f"Could not load {file.path}{origin}. {error}") from error
        self.model.device = device_to
        return file.size_bytes

    def partially_unload(self, device_to: torch.device, *limits: Any, **named_limits: Any) -> int:
        return 0  # ComfyUI then unloads all of it

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            with one_at_a_time:
                _close(self._loaded)
            self.model.device = self.offload_device


_shared: weakref.WeakValueDictionary[tuple[str, torch.device], VaeRunnerPatcher] = weakref.WeakValueDictionary()


def patcher_for(file: VaeFile, backend: Backend, latent_scale: float) -> VaeRunnerPatcher:
    """Nodes that use one file share its engines."""
    patcher = _shared.setdefault((file.key, backend.device), VaeRunnerPatcher(file, backend, latent_scale))
    patcher.file = file  # the same content may have moved
    return patcher


def _close(loaded: list[VaeRunner]) -> None:
    while loaded:
        loaded.pop().close()
