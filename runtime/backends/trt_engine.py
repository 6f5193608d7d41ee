"""A loaded TensorRT plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..engine import Engine, Shape, ShapeRange
from ..errors import REEXPORT
from .trt_kernels import Kernels
from .trt_launcher import TensorRTLauncher, blocking_stream
from .trt_library import Library


class TensorRTEngine(Engine):
    def __init__(self, library: Library, plan: torch.Tensor, device: torch.device, kernels: Kernels) -> None:
        self.device, self._library, self._kernels = device, library, kernels
        self._refitter: Any = None
        self._config: Any = None
        self._latest: tuple[Any, TensorRTLauncher] | None = None  # of `run`, with its shapes
        with torch.cuda.device(device):
            self._stream = blocking_stream(device)
            self._runtime, self._engine = library.deserialize(plan.numpy().data, device)
        names, output = list(self._engine), library.trt.TensorIOMode.OUTPUT
        self.output_names = [name for name in names if self._engine.get_tensor_mode(name) == output]
        inputs = (name for name in names if name not in self.output_names)
        self.input_dtypes = {name: library.dtypes[self._engine.get_tensor_dtype(name)] for name in inputs}
        self._profiles = list(map(self._read_profile, range(self._engine.num_optimization_profiles)))
        self.input_shapes = self._profiles[-1]

    def launcher(self, shapes: Mapping[str, Shape], outputs: Sequence[str], context: Any = None) -> TensorRTLauncher:
        """Each has a context of its own, so sizes that alternate cost nothing."""
        self._kernels.may_have_grown = True
        # The first profile that takes these shapes. The last is the widest, so it is the one to refuse them.
        fits = [
            all(each[name].covers(shape) for name, shape in shapes.items() if name in each) for each in self._profiles
        ]
        profile = fits.index(True) if any(fits) else len(fits) - 1
        with torch.cuda.device(self.device):
            context = context or self._new_context()
            if profile != context.active_optimization_profile:
                switched = context.set_optimization_profile_async(profile, self._stream.cuda_stream)
                self._library.check(switched, "switch to the kernels for this size")
                self._stream.synchronize()
            makers = self._runtime, self._engine, self._kernels, self._config  # a tuple lets go of its last first
            return TensorRTLauncher(self._library, context, self._stream, shapes, outputs, makers)

    def run(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """With one context for all sizes, as a VAE's takes long to start."""
        shapes = {name: tuple(each.shape) for name, each in inputs.items()}
        with torch.cuda.device(self.device):
            if self._latest is None or self._latest[0] != shapes:
                torch.cuda.synchronize()  # a context's shapes must not change under a running call
                context, self._latest = self._latest and self._latest[1].context, None
                self._latest = shapes, self.launcher(shapes, self.output_names, context)
            given = (each.to(self.device, self.input_dtypes[name]) for name, each in inputs.items())
            return dict(zip(self.output_names, self._latest[1](*given), strict=True))

    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        trt, check = self._library.trt, self._library.check
        with torch.cuda.device(self.device):
            if self._refitter is None:
                self._refitter = trt.Refitter(self._engine, self._library.logger)
            sent = self._offer(self._refitter, weights)
            torch.cuda.synchronize()  # the refit runs on a stream of TensorRT's own
            check(self._refitter.refit_cuda_engine(), f"refit {len(sent)} weights")
            for name in sent:
                check(self._refitter.unset_named_weights(name), f"let go of '{name}'")

    def companions(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        with torch.cuda.device(self.device):
            trial = self._library.trt.Refitter(self._engine, self._library.logger)  # never committed
            offered = self._offer(trial, weights)
            return [name for name in trial.get_missing_weights() if name not in offered]

    def save_kernels(self) -> None:
        self._kernels.save()

    def close(self) -> None:
        with torch.cuda.device(self.device):
            try:
                torch.cuda.synchronize()
                self.save_kernels()
            finally:
                # TensorRT wants each object gone before the one that made it.
                self._refitter = self._latest = None
                self._config = None
                self._engine = None
                self._runtime = None

    def _new_context(self) -> Any:
        trt, check = self._library.trt, self._library.check
        if self._config is None:
            config = check(self._engine.create_runtime_config(), "configure the engine")
            config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            self._kernels.attach(config)
            self._config = config
        return check(self._engine.create_execution_context(self._config), "start the engine")

    def _offer(self, refitter: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the tensors that the refitter points into, which must outlive its use of them."""
        trt = self._library.trt
        trt_dtypes = {torch_dtype: trt_dtype for trt_dtype, torch_dtype in self._library.dtypes.items()}
        offered = {name: weight.to(self.device).contiguous() for name, weight in weights.items()}
        for name, weight in offered.items():
            values = trt.Weights(trt_dtypes[weight.dtype], weight.data_ptr(), weight.numel())
            accepted = refitter.set_named_weights(name, values, trt.TensorLocation.DEVICE)
            self._library.check(accepted, f"take new values for '{name}'", REEXPORT)
        return offered

    def _read_profile(self, index: int) -> dict[str, ShapeRange]:
        def ends(name: str) -> Any:
            shape = tuple(self._engine.get_tensor_shape(name))
            return self._engine.get_tensor_profile_shape(name, index) if -1 in shape else [shape] * 3

        return {name: ShapeRange(*map(tuple, ends(name))) for name in self.input_dtypes}
