"""The kernels that TensorRT-RTX compiles at run time, shared by the engines of one graph and kept on disk."""

from typing import Any

from ..cache import DiskCache
from .trt_library import Library


class Kernels:
    def __init__(self, library: Library, cache: DiskCache, name: str) -> None:
        self._library, self._cache, self._name = library, cache, name
        self._compiled: Any = None  # stays None for classic TensorRT, whose plans hold their kernels
        self._saved_bytes = 0
        self.may_have_grown = False

    def attach(self, config: Any) -> None:
        if self._compiled is None:
            saved = self._cache.read(self._name) or b""
            self._compiled, self._saved_bytes = self._library.open_kernel_cache(config, saved), len(saved)
        if self._compiled is not None:
            self._library.attach_kernel_cache(config, self._compiled)

    def save(self) -> None:
        if not self.may_have_grown or self._compiled is None:
            return
        self.may_have_grown = False
        kernels = memoryview(self._library.check(self._compiled.serialize(), "save its compiled kernels"))
        if kernels.nbytes != self._saved_bytes:
            self._cache.write(self._name, kernels)
            self._saved_bytes = kernels.nbytes
