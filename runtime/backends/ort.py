"""ONNX Runtime, which runs the same graphs as TensorRT where there is no TensorRT."""

import functools
import os
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import Version

from ..dtypes import FP8
from ..engine import CONSTANT, Backend, BuiltWith, Engine, Launcher, Plan, Shape, ShapeRange
from ..errors import USE_LESS_MEMORY, AnvilError, BackendError, ShortageError
from ..onnx_writer import OnnxWriter
from ..program.stored import part_of_plan
from ..progress import OnProgress

ONNXRUNTIME = "onnxruntime"
_OLDEST = (1, 23)  # the first with opset 23's Attention
_CUDA = "CUDAExecutionProvider"
_ANY_LENGTH = 2**31 - 1
# ONNX's element type numbers.
_TYPES = {
    "tensor(float)": (torch.float32, 1),
    "tensor(float16)": (torch.float16, 10),
    "tensor(bfloat16)": (torch.bfloat16, 16),
    "tensor(float8e4m3fn)": (FP8, 17),
    "tensor(uint8)": (FP8, 2),  # an FP8 input's bytes, in the first release's plans
    "tensor(int8)": (torch.int8, 3),
    "tensor(int32)": (torch.int32, 6),
    "tensor(int64)": (torch.int64, 7),
    "tensor(bool)": (torch.bool, 9),
}

_OUT_OF_MEMORY = ("failed to allocate memory", "bad_alloc", "bad allocation", "out of memory")


class OnnxRuntimeBackend(Backend):
    takes_fp8 = True  # it computes the same numbers, in wider arithmetic

    def __init__(self, device: torch.device) -> None:
        try:
            import onnxruntime
        except (ImportError, OSError) as error:
            raise BackendError(f"ONNX Runtime cannot be imported ({error}).") from error
        if Version(onnxruntime.__version__).release < _OLDEST:
            raise BackendError(f"ONNX Runtime {onnxruntime.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}.")
        self._ort = onnxruntime
        on_gpu = device.type == "cuda" and _cuda_provider_loads(onnxruntime)
        self.device = device if on_gpu else torch.device("cpu")
        self.stores_scores = not on_gpu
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
        tuned: Sequence[Mapping[str, Shape]] = (),
    ) -> Plan:
        # Nothing is compiled: the plan is the graph, and the weights to feed it.
        on_progress(1.0)
        plan = {CONSTANT + name: weight for name, weight in constants.items()}
        return {"graph": torch.frombuffer(bytearray(graph), dtype=torch.uint8), **plan}

    def load(self, plan: Plan, graph_key: str) -> Engine:
        providers: list[Any] = ["CPUExecutionProvider"]
        if self.device.type == "cuda":
            providers.insert(0, (_CUDA, {"device_id": self.device.index or 0}))
        options = self._ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = torch.get_num_threads()
        # Spinning threads would compete with PyTorch's between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Its fused 8-bit matmuls saturate on processors without VNNI.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # A graph may come from anyone, and could name any file as its external data.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        try:
            graph = plan["graph"].numpy().tobytes()
            session = self._ort.InferenceSession(graph, options, providers, enable_fallback=False)
        except Exception as error:
            raise _failure("load", error, "Update it, or export again.") from error
        types = {}
        for value in session.get_inputs():
            if value.type not in _TYPES:
                raise BackendError(
                    f"The input {value.name!r:.200} has the unsupported type {value.type}. Export again."
                )
            types[value.name] = _TYPES[value.type]
        constants = part_of_plan(plan, CONSTANT)
        return OnnxRuntimeEngine(session, types, constants, self.device)


@functools.cache
def _cuda_provider_loads(onnxruntime: Any) -> bool:
    """It is listed even where its CUDA or cuDNN is missing. A session then goes on without it, on the CPU."""
    if _CUDA not in onnxruntime.get_available_providers():
        return False
    writer = OnnxWriter()
    writer.output("y", writer.input("x", [1], torch.float32), [1], torch.float32)
    session = onnxruntime.InferenceSession(writer.serialized(), providers=[_CUDA])
    return _CUDA in session.get_providers()


def _failure(action: str, error: Exception, advice: str) -> AnvilError:
    if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
        return ShortageError(f"Memory ran out as ONNX Runtime went to {action} the graph. {USE_LESS_MEMORY}")
    return BackendError(f"ONNX Runtime could not {action} the graph: {error!r:.1000}\n{advice}")


class OnnxRuntimeEngine(Engine):
    def __init__(
        self,
        session: Any,
        types: Mapping[str, tuple[torch.dtype, int]],
        constants: Mapping[str, torch.Tensor],
        device: torch.device,
    ) -> None:
        self.device = device
        self._session = session
        self._types = types
        # Copies, as the file that they are views of may be overwritten.
        self._constants = {name: weight.to(device, copy=True).contiguous() for name, weight in constants.items()}
        inputs = [value for value in session.get_inputs() if value.name not in constants]
        self.input_shapes = {value.name: _ends(value.shape) for value in inputs}
        self.input_dtypes = {value.name: types[value.name][0] for value in inputs}
        self.output_names = [value.name for value in session.get_outputs()]

    def launcher(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Launcher:
        return _Launcher(self, list(shapes), outputs)

    def refit(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, weight in weights.items():
            if name not in self._constants or self._constants[name].shape != weight.shape:
                raise BackendError(f"The engine has no weight '{name}' of shape {list(weight.shape)}. Export again.")
            self._constants[name] = weight.to(self.device, copy=True).contiguous()

    def run(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        binding = self._session.io_binding()
        alive = []
        try:
            for name, value in {**self._constants, **inputs}.items():
                dtype, element_type = self._types[name]
                tensor = value.to(self.device, dtype).contiguous()
                alive.append(tensor)
                shape = tuple(tensor.shape)
                binding.bind_input(
                    name, self.device.type, self.device.index or 0, element_type, shape, tensor.data_ptr()
                )
            for name in self.output_names:
                binding.bind_output(name)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self._session.run_with_iobinding(binding)
        except torch.cuda.OutOfMemoryError:
            raise  # ComfyUI's VAEs and AnvilAccelerate have answers to it
        except Exception as error:
            raise _failure("run", error, "Export the model again.") from error
        outputs = zip(self.output_names, binding.copy_outputs_to_cpu(), strict=True)
        made = {name: torch.from_numpy(values).to(self.device) for name, values in outputs}
        return {name: each.view(FP8) if each.dtype == torch.uint8 else each for name, each in made.items()}

    def close(self) -> None:
        self._session, self._constants = None, {}


@dataclass(eq=False)
class _Launcher(Launcher):
    engine: Engine
    inputs: Sequence[str]
    outputs: Sequence[str]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = self.engine.run(dict(zip(self.inputs, inputs, strict=True)))
        return [results[name] for name in self.outputs]


def _ends(shape: list[Any]) -> ShapeRange:
    return ShapeRange(*(tuple(n if isinstance(n, int) else free for n in shape) for free in (1, 1, _ANY_LENGTH)))
