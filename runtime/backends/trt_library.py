"""The one module that imports TensorRT, and every difference between its flavours and versions."""

import functools
import importlib
import importlib.util
import logging
import threading
from collections import deque
from typing import Any, TypeVar

import torch
from packaging.version import Version

from ..engine import TITLES
from ..errors import BackendError

logger = logging.getLogger(__name__)

T = TypeVar("T")

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
_OLDEST = {CLASSIC: (10, 15), RTX: (1, 4)}
OLDEST_RTX_BUILDER = (1, 6)  # earlier ones compute some graphs wrongly, and only run what they have built
RTX_MAGIC, _RTX_VERSION = b"vtrt", slice(24, 28)  # in a plan's header
TURING, ADA, HOPPER = (7, 5), (8, 9), (9, 0)
_ONLY_ITS_SHAPE = "is unused or used only at compile-time"  # said of an input that gives an engine a length
_DIAGNOSES = {
    "VERSION_MISMATCH": "It was built with another version.",
    "UNSUPPORTED_CC": "It was built for another GPU.",
    "OLD_CUDA_DRIVER": "It needs a newer NVIDIA driver.",
    "OLD_CUDA_RUNTIME": "It needs a newer CUDA.",
    "INSUFFICIENT_GPU_MEMORY": "It needs more VRAM than this GPU has.",
    "MALFORMED_ENGINE": "It is damaged, or is not a TensorRT-RTX plan.",
}


class Library:
    def __init__(self, flavour: str) -> None:
        self.flavour = flavour
        self.title = TITLES[flavour]
        try:
            self.trt: Any = importlib.import_module(module_of(flavour))
            self.version: str = self.trt.__version__
        except (ImportError, OSError, AttributeError) as error:
            raise BackendError(f"{self.title} cannot be imported ({error}).") from error
        self.release = Version(self.version).release[:2]
        if self.release < _OLDEST[flavour]:
            oldest = ".".join(map(str, _OLDEST[flavour]))
            raise BackendError(f"{self.title} {self.version} is older than {oldest}.")
        # RTX times nothing while it builds; it compiles kernels at run time instead.
        self.times_kernels = flavour == CLASSIC
        # For a range, RTX runs dynamic-shape kernels even at the tuned size. A profile of one size gets faster ones.
        self.has_static_kernels = flavour == RTX
        self._errors: deque[tuple[int, str]] = deque(maxlen=8)  # with the thread that logged each
        self.logger = self._make_logger()
        trt = self.trt
        self.dtypes = {
            trt.float32: torch.float32,
            trt.float16: torch.float16,
            trt.bfloat16: torch.bfloat16,
            trt.uint8: torch.float8_e4m3fn,  # an FP8 input's bytes, in the first release's plans
            trt.fp8: torch.float8_e4m3fn,
            trt.int8: torch.int8,
            trt.int32: torch.int32,
            trt.int64: torch.int64,
            trt.bool: torch.bool,
        }

    def check(self, result: T, action: str, advice: str = "") -> T:
        """TensorRT reports failure by returning None or False, and gives the reason only to its logger."""
        if result is None or result is False:
            raise BackendError(
                f"{self.title} {self.version} could not {action}. Its message: {self.take_errors() or '(none)'}\n"
                f"{advice or 'Close other programs that use the GPU and try again, or use another backend.'}"
            )
        # Another thread's errors explain a failure that it has yet to report.
        if any(thread == threading.get_ident() for thread, _ in self._errors.copy()):
            self._errors.clear()
        return result

    def take_errors(self) -> str:
        reasons = "\n".join(message for _, message in self._errors.copy())  # another thread may add to them
        self._errors.clear()
        return reasons

    def require_support(self, capability: tuple[int, int]) -> None:
        supported = capability >= TURING
        if self.flavour == RTX:
            on_hopper = capability == HOPPER and self.release < (1, 7)
            supported &= capability < HOPPER or capability >= (12, 0) or on_hopper
        if not supported:
            raise BackendError(
                f"{self.title} {self.version} does not support compute capability {capability[0]}.{capability[1]}."
            )

    def require_builder(self) -> None:
        if self.flavour == RTX and self.release < OLDEST_RTX_BUILDER:
            oldest = ".".join(map(str, OLDEST_RTX_BUILDER))
            raise BackendError(f"Building needs {self.title} {oldest} or later, and this is {self.version}.")

    def configure(self, config: Any, capability: tuple[int, int] | None, on_gpu: bool, has_fp8: bool) -> None:
        """Without a capability, RTX builds for all of the cards that it supports."""
        if self.flavour != RTX:
            return
        if capability is not None:
            target = "CURRENT" if on_gpu else f"SM{capability[0]}{capability[1]}"
            if capability == HOPPER:  # these are faster there than the kernels that CURRENT picks
                target = "SM89" if has_fp8 else "SM80"
            config.num_compute_capabilities = 1
            self.check(config.set_compute_capability(getattr(self.trt.ComputeCapability, target), 0), "target this GPU")

    def configure_memory(self, config: Any, is_static: bool, has_convolution_inputs: bool) -> None:
        if self.flavour != RTX:
            return
        # NVIDIA asks for this before stream capture. With dynamic shapes, 1.6 then cannot size its scratch for a call.
        if is_static:
            config.set_flag(self.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if has_convolution_inputs:  # for a small picture, other streams would copy them all at once
            config.max_aux_streams = 0

    def deserialize(self, plan: memoryview, device: torch.device) -> tuple[Any, Any]:
        """The runtime, which must outlive its engine, and the engine."""
        self.require_own_version(plan)
        runtime = self.trt.Runtime(self.logger)
        runtime.engine_host_code_allowed = False  # a plan may come from anyone
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            reasons = self.take_errors()
            raise BackendError(
                f"{self.title} {self.version} on {torch.cuda.get_device_name(device)} could not load the engine. "
                f"{self.diagnose(runtime, plan)} Its message: {reasons or '(none)'}\n"
                "If VRAM is short, free some. Otherwise export it again on this machine."
            )
        return runtime, engine

    def require_own_version(self, plan: memoryview) -> None:
        """TensorRT-RTX goes on to load a plan whose header names another version."""
        if self.flavour == RTX and (reason := other_rtx_version(plan, self.version)):
            raise BackendError(reason)

    def diagnose(self, runtime: Any, plan: memoryview) -> str:
        """Asked only after a failure, as NVIDIA does not list every GPU on which RTX's plans run."""
        found = []
        if self.flavour == RTX and len(plan) >= runtime.engine_header_size:
            flags = int(runtime.get_engine_validity(plan[: runtime.engine_header_size])[1])
            known = self.trt.EngineInvalidityDiagnostics
            found = [text for name, text in _DIAGNOSES.items() if flags & int(getattr(known, name, 0))]
            self.take_errors()
        return " ".join(found) or "It is damaged, or was built for another GPU, platform or version."

    def open_kernel_cache(self, config: Any, saved: bytes) -> Any | None:
        if self.flavour != RTX:
            return None
        cache = self.check(config.create_runtime_cache(), "create a runtime cache")
        if saved and not cache.deserialize(saved):
            logger.info("Compiling kernels again, as the cached ones were refused: %s", self.take_errors())
            self.check(cache.reset(), "reset the runtime cache")
        return cache

    def attach_kernel_cache(self, config: Any, cache: Any) -> None:
        # Fallback kernels would give one picture on the first run and a slightly different one later.
        config.dynamic_shapes_kernel_specialization_strategy = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.check(config.set_runtime_cache(cache), "attach the runtime cache")

    def can_capture(self, context: Any, stream: torch.cuda.Stream) -> bool:
        return self.flavour != RTX or bool(context.is_stream_capturable(stream.cuda_stream))

    def _make_logger(self) -> Any:
        trt, errors, title = self.trt, self._errors, self.title

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                    errors.append((threading.get_ident(), message))
                    logger.error("%s: %s", title, message)
                elif severity == trt.ILogger.WARNING and _ONLY_ITS_SHAPE not in message:
                    logger.warning("%s: %s", title, message)

        return Logger()


def module_of(flavour: str) -> str:
    """TensorRT-RTX's wheels hold only its bindings: `tensorrt_rtx` is a source package, or from NVIDIA's archive."""
    return f"{RTX}_bindings" if flavour == RTX and importlib.util.find_spec(f"{RTX}_bindings") else flavour


@functools.cache
def load_library(flavour: str) -> Library:
    """One per process, because TensorRT keeps the first logger that it is given."""
    return Library(flavour)


def other_rtx_version(header: bytes | memoryview, version: str) -> str:
    """Why a TensorRT-RTX plan that starts like this does not suit `version`, or nothing."""
    if header[: len(RTX_MAGIC)] != RTX_MAGIC or len(header) < _RTX_VERSION.stop:
        return ""
    major, minor, patch, build = header[_RTX_VERSION]
    if version.startswith(f"{major}.{minor}.{patch}."):
        return ""
    return (
        f"The plan was built with another version, {TITLES[RTX]} {major}.{minor}.{patch}.{build}, and this is "
        f"{version}. Install that version, or export it again on this machine."
    )
