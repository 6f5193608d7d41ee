"""ONNX Runtime, which runs the same graphs as TensorRT where there is no TensorRT."""

import platform
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .engine import Backend, BuiltWith, Engine, Inputs, Plan, ShapeRange, Zeros
from .errors import BackendError
from .progress import OnProgress

ONNXRUNTIME = "onnxruntime"
_OLDEST = (1, 23)  # the first with opset 23's Attention
_CONSTANT = "constant/"
_ANY_LENGTH = 2**31 - 1
# ONNX's element type numbers.
_TYPES = {
    "tensor(float)": (torch.float32, 1),
    "tensor(float16)": (torch.float16, 10),
    "tensor(bfloat16)": (torch.bfloat16, 16),
    "tensor(float8e4m3fn)": (torch.float8_e4m3fn, 17),
    "tensor(int32)": (torch.int32, 6),
    "tensor(int64)": (torch.int64, 7),
    "tensor(bool)": (torch.bool, 9),
}


class OnnxRuntimeBackend(Backend):
    max_opset = 23
    takes_fp8 = True  # it computes the same numbers, in wider arithmetic

    def __init__(self, device: torch.device) -> None:
        try:
            import onnxruntime
        except (ImportError, OSError) as error:
            raise BackendError(f"ONNX Runtime cannot be imported ({error}).") from error
        if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
            raise BackendError(f"ONNX Runtime {onnxruntime.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}.")
        self._ort = onnxruntime
        on_gpu = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        self.device = device if on_gpu else torch.device("cpu")
        gpu = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
        self.built_with = BuiltWith(ONNXRUNTIME, onnxruntime.__version__, gpu, platform.system())

    def compute_dtype(self, wanted: torch.dtype) -> torch.dtype:
        return wanted if wanted == torch.float16 and self.device.type == "cuda" else torch.float32

    def build(
        self,
        graph: bytes,
        shapes: Mapping[str, ShapeRange],
        constants: Mapping[str, torch.Tensor],
        refittable: Collection[str],
        on_progress: OnProgress,
    ) -> Plan:
        # Nothing is compiled: the plan is the graph, and the weights to feed it.
        on_progress(1.0)
        plan = {_CONSTANT + name: weight for name, weight in constants.items()}
        return {"graph": torch.frombuffer(bytearray(graph), dtype=torch.uint8), **plan}

    def load(self, plan: Plan, graph_key: str) -> Engine:
        providers: list[Any] = ["CPUExecutionProvider"]
        if self.device.type == "cuda":
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": self.device.index or 0}))
        options = self._ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = torch.get_num_threads()
        # Spinning threads would compete with PyTorch's between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = self._ort.InferenceSession(plan["graph"].numpy().tobytes(), options, providers)
        except Exception as error:
            raise BackendError(
                f"ONNX Runtime could not load the graph: {error}\nUpdate it, or export again."
            ) from error
        constants = {name.removeprefix(_CONSTANT): plan[name] for name in plan if name.startswith(_CONSTANT)}
        return OnnxRuntimeEngine(session, constants, self.device)


class OnnxRuntimeEngine(Engine):
    def __init__(self, session: Any, constants: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self.device = device
        self._session = session
        self._types = {value.name: _TYPES[value.type] for value in session.get_inputs()}
        self._constants = {name: weight.to(device).contiguous() for name, weight in constants.items()}
        self._bound: dict[str, torch.Tensor] = {}

    def bind(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._bound = dict(weights)

    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, weight in weights.items():
            if name not in self._constants or self._constants[name].shape != weight.shape:
                raise BackendError(f"The engine has no weight '{name}' of shape {list(weight.shape)}. Export again.")
            self._constants[name] = weight.to(self.device, copy=True).contiguous()

    def run(self, inputs: Inputs) -> torch.Tensor:
        return next(iter(self.run_all(inputs).values()))

    def run_all(self, inputs: Mapping[str, torch.Tensor | Zeros]) -> dict[str, torch.Tensor]:
        names = [value.name for value in self._session.get_outputs()]
        binding = self._session.io_binding()
        alive = []
        try:
            for name, value in {**self._constants, **self._bound, **inputs}.items():
                dtype, element_type = self._types[name]
                if isinstance(value, Zeros):
                    value = torch.zeros(value.shape, dtype=dtype)
                tensor = value.to(self.device, dtype).contiguous()
                alive.append(tensor)
                shape = tuple(tensor.shape)
                binding.bind_input(
                    name, self.device.type, self.device.index or 0, element_type, shape, tensor.data_ptr()
                )
            for name in names:
                binding.bind_output(name)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise BackendError(f"ONNX Runtime could not run the graph: {error!r}\nExport the model again.") from error
        outputs = zip(names, binding.copy_outputs_to_cpu(), strict=True)
        return {name: torch.from_numpy(values).to(self.device) for name, values in outputs}

    def input_shapes(self) -> dict[str, ShapeRange]:
        def ends(shape: list[Any]) -> ShapeRange:
            return ShapeRange(
                *(tuple(n if isinstance(n, int) else free for n in shape) for free in (1, 1, _ANY_LENGTH))
            )

        inputs = self._session.get_inputs()
        return {value.name: ends(value.shape) for value in inputs if value.name not in self._constants}

    def input_dtypes(self) -> dict[str, torch.dtype]:
        return {name: dtype for name, (dtype, _) in self._types.items() if name not in self._constants}

    def working_bytes(self) -> int:
        return 0  # ONNX Runtime does not tell

    def rest(self) -> None:
        pass  # its arena lasts as long as the session

    def close(self) -> None:
        self._session = None
        self._constants, self._bound = {}, {}
