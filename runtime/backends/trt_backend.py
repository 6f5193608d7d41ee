"""Builds and loads TensorRT plans, by one path for both flavours."""

import contextlib
import platform
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..cache import DiskCache, key_of
from ..engine import Backend, BuiltWith, Plan, Shape, ShapeRange
from ..errors import BackendError
from ..progress import OnProgress
from .trt_engine import TensorRTEngine
from .trt_graph import for_tensorrt, has_convolution_inputs, has_fp8
from .trt_kernels import Kernels
from .trt_library import ADA, OLDEST_RTX_BUILDER, RTX, TURING, Library

_BUILD_ADVICE = "Try a smaller size or range, free some VRAM, or choose another `precision` or `backend`."


class TensorRTBackend(Backend):
    is_capturable = True

    def __init__(
        self, library: Library, device: torch.device, cache: DiskCache, capability: tuple[int, int] | None = None
    ) -> None:
        """On the CPU device, TensorRT-RTX can build fixed plans but not run them: for `capability`, or for any card."""
        self.library, self.device, self.cache = library, device, cache
        on_gpu = device.type == "cuda"
        self.capability = torch.cuda.get_device_capability(device) if on_gpu else capability
        if self.capability is not None:
            library.require_support(self.capability)
        self.takes_fp8 = self.capability is None or self.capability >= ADA
        self.multiplies_in_fp32 = (library.flavour, self.capability) != (RTX, TURING)
        self.sums_convolutions = self.has_exact_group_norm = library.flavour != RTX
        self.takes_single_cells = library.flavour != RTX or library.release >= OLDEST_RTX_BUILDER
        self.has_static_kernels = library.has_static_kernels
        gpu = torch.cuda.get_device_name(device) if on_gpu else "any RTX GPU"
        self.built_with = BuiltWith(library.flavour, library.version, gpu, platform.system())
        self._kernels: weakref.WeakValueDictionary[str, Kernels] = weakref.WeakValueDictionary()

    def compute_dtype(self, wanted: torch.dtype) -> torch.dtype:
        lacks_bf16 = self.capability is not None and self.capability < (8, 0)
        return torch.float32 if wanted == torch.float64 or (wanted == torch.bfloat16 and lacks_bf16) else wanted

    def build(
        self,
        graph: bytes,
        shapes: Mapping[str, ShapeRange],
        constants: Mapping[str, torch.Tensor],
        refittable: Collection[str],
        on_progress: OnProgress,
        tuned: Sequence[Mapping[str, Shape]] = (),
    ) -> Plan:
        trt, check = self.library.trt, self.library.check
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            builder = trt.Builder(self.library.logger)
            typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
            network = check(builder.create_network(typed), "create a network")
            # The parser points into these until the build ends.
            host_constants = {name: weight.cpu().contiguous() for name, weight in constants.items()}
            parser = trt.OnnxParser(network, self.library.logger)
            self._parse(parser, graph, host_constants)

            config = check(builder.create_builder_config(), "create a build configuration")
            self.library.configure(config, self.capability, on_gpu, has_fp8(graph))
            is_static = all(-1 not in network.get_input(index).shape for index in range(network.num_inputs))
            self.library.configure_memory(config, is_static, has_convolution_inputs(graph, constants))
            for profile in self._profiles(shapes, tuned):
                self._add_profile(builder, config, profile)
            if refittable:
                config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
                for name in refittable:
                    check(network.mark_weights_refittable(name), f"make '{name}' refittable", "Turn `lora` off.")
            timings = self._attach_timings(config)
            monitor = config.progress_monitor = _make_monitor(trt, on_progress)

            plan = builder.build_serialized_network(network, config)
            if monitor.interruption is not None:
                self.library.take_errors()
                raise monitor.interruption
            check(plan, "build the engine", _BUILD_ADVICE)
            if timings is not None:
                self.cache.write(self._timings_name, memoryview(check(timings.serialize(), "save its timing cache")))
        return {"engine": torch.frombuffer(plan, dtype=torch.uint8)}

    def load(self, plan: Plan, graph_key: str) -> TensorRTEngine:
        name = f"{key_of(self.built_with, graph_key)}.kernels"
        kernels = self._kernels.setdefault(name, Kernels(self.library, self.cache, name))
        return TensorRTEngine(self.library, plan["engine"], self.device, kernels)

    def _parse(self, parser: Any, graph: bytes, constants: Mapping[str, torch.Tensor]) -> None:
        loaded = parser.load_model_proto(for_tensorrt(graph, constants)) and all(
            parser.load_initializer(name, weight.data_ptr(), weight.nbytes) for name, weight in constants.items()
        )
        if not (loaded and parser.parse_model_proto()):
            reasons = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            logged = self.library.take_errors()
            raise BackendError(
                f"{self.library.title} {self.library.version} could not read the ONNX graph. "
                f"Its message: {reasons or logged}\nUpdate it, or choose another `precision` or `backend`."
            )

    def _profiles(
        self, shapes: Mapping[str, ShapeRange], tuned: Sequence[Mapping[str, Shape]]
    ) -> list[Mapping[str, ShapeRange]]:
        fixed = [{name: ShapeRange(shape, shape, shape) for name, shape in point.items()} for point in tuned]
        return [*(each for each in fixed if self.has_static_kernels and each != shapes), shapes]

    def _add_profile(self, builder: Any, config: Any, shapes: Mapping[str, ShapeRange]) -> None:
        profile = builder.create_optimization_profile()
        for name, shape in shapes.items():
            profile.set_shape(name, *shape)
        self.library.check(config.add_optimization_profile(profile) >= 0, "accept the size range", _BUILD_ADVICE)

    @property
    def _timings_name(self) -> str:
        return f"{key_of(self.built_with)}.timings"

    def _attach_timings(self, config: Any) -> Any | None:
        if not self.library.times_kernels:
            return None
        for saved in (self.cache.read(self._timings_name) or b"", b""):
            timings = config.create_timing_cache(saved)
            if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
                return timings
        return self.library.check(None, "create a timing cache")


def _make_monitor(trt: Any, on_progress: OnProgress) -> Any:
    class Monitor(trt.IProgressMonitor):
        """TensorRT swallows exceptions from here, so a cancellation is kept until the build returns."""

        def __init__(self) -> None:
            super().__init__()
            self.interruption: BaseException | None = None
            self.phases: dict[str, tuple[int, int]] = {}  # steps done and in all, outermost first
            self.furthest = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = (0, max(steps, 1))

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                self.phases[name] = (step + 1, self.phases[name][1])
            fraction = 0.0
            for done, steps in reversed(list(self.phases.values())):
                fraction = min((done + fraction) / steps, 1.0)
            self.furthest = max(self.furthest, fraction)
            if self.interruption is None:
                try:
                    on_progress(self.furthest)
                except BaseException as interruption:
                    self.interruption = interruption
            return self.interruption is None

    return Monitor()
