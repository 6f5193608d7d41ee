"""Starts what an earlier pack's file holds: its plan, and Anima's text adapter."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..runtime.backends.choice import open_backend
from ..runtime.backends.ort import ONNXRUNTIME
from ..runtime.backends.trt_library import CLASSIC, RTX, RTX_MAGIC
from ..runtime.bundle.legacy import LegacyFile, starts_as_plan
from ..runtime.cache import DiskCache, key_of
from ..runtime.errors import BackendError, BundleError
from ..runtime.program.runner import Runner
from ..runtime.progress import ignore_progress

_ONNX_START = b"\x08"  # the tag of ir_version
_AGAIN = "Export the checkpoint again: the same export nodes work."
_CPU = torch.device("cpu")


def open_plan(file: LegacyFile, device: torch.device, cache: DiskCache) -> Runner:
    """On the backend that the plan is for. As in Anvil's own bundles, ONNX Runtime's plan is an ONNX graph."""
    plan = file.read(file.plan)
    start = plan[:4].numpy().tobytes()
    try:
        if starts_as_plan(start):
            backend = open_backend(RTX if start == RTX_MAGIC else CLASSIC, device, cache)
            return Runner.load(backend, {"engine": plan}, key_of(file.path.name, file.stamp))
        if start.startswith(_ONNX_START):
            return _open_graph(plan, {weight.plan_name for weight in file.weight_map.values()}, device, cache)
    except BackendError as error:
        raise BackendError(
            f"{file.path.name} cannot be loaded. {error}\nA plan needs the TensorRT version and the kind of GPU that "
            f"built it. {_AGAIN}"
        ) from error
    except KeyError as error:  # a TensorRT dtype
        raise BundleError(f"{file.path.name} has a tensor of the unsupported type {error}. {_AGAIN}") from error
    raise BundleError(
        f"{file.path} is damaged or holds no TensorRT plan: where one should be, it has {start!r}. "
        "Copy it again, or export again."
    )


class TextAdapter:
    """Takes the place of ComfyUI's LLMAdapter. It runs on the CPU, once for each prompt."""

    def __init__(self, file: LegacyFile, cache: DiskCache) -> None:
        if file.adapter is None:
            raise BundleError(
                f"{file.path.name} has no text adapter, which Anima needs. Choose the .bundle that Reforge wrote, or "
                "another model_type."
            )
        try:
            self._engine = _open_graph(file.read(file.adapter), (), _CPU, cache)
        except (BackendError, KeyError) as error:
            raise BackendError(f"The text adapter in {file.path.name} cannot be loaded. {error}") from error
        self._taken = self._engine.engines[0].input_dtypes.keys()
        needed = {"source_hidden_states", "target_input_ids"}
        if not needed <= self._taken <= {*needed, "target_attention_mask", "source_attention_mask"}:
            raise BundleError(
                f"The ONNX model in {file.path.name} takes {sorted(self._taken)!r:.200}, so it is not Anima's text "
                f"adapter. {_AGAIN}"
            )

    def __call__(self, embeddings: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        tokens = token_ids.shape[1]
        rows = []
        for row in embeddings.split(1):  # the graph's batch is fixed at one
            inputs = {
                "source_hidden_states": row,
                "target_input_ids": token_ids,
                "target_attention_mask": torch.ones(1, 1, tokens, tokens),
                "source_attention_mask": torch.ones(1, 1, tokens, row.shape[1]),
            }
            rows.append(self._engine.run({name: inputs[name] for name in self._taken}))
        return torch.cat(rows).to(embeddings)


def _open_graph(data: torch.Tensor, refittable: Collection[str], device: torch.device, cache: DiskCache) -> Runner:
    backend = open_backend(ONNXRUNTIME, device, cache)
    graph, weights = _with_weights_as_inputs(data.numpy().tobytes(), refittable)
    return Runner.load(backend, backend.build(graph, {}, weights, weights.keys(), ignore_progress), "")


def _with_weights_as_inputs(graph: bytes, names: Collection[str]) -> tuple[bytes, dict[str, torch.Tensor]]:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise BackendError(f"onnx cannot be imported ({error}). Install the pack's requirements.txt.") from error
    try:
        model = onnx.load_model_from_string(graph)
        # ONNX Runtime would read whichever file such a tensor names.
        if any(tensor.data_location == tensor.EXTERNAL for tensor in _parts_of_type(model, onnx.TensorProto)):
            raise ValueError("it keeps weights in another file")
        weights = {}
        for index in reversed(range(len(model.graph.initializer))):
            if (tensor := model.graph.initializer[index]).name in names:
                weights[tensor.name] = torch.from_numpy(onnx.numpy_helper.to_array(tensor).copy())
                model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
                del model.graph.initializer[index]
    except (DecodeError, ValueError, TypeError) as error:
        raise BackendError(f"Its ONNX graph is damaged ({error!s:.200}). Copy the file again.") from error
    return (model.SerializeToString() if weights else graph), weights


def _parts_of_type(message: Any, wanted: type) -> Iterator[Any]:
    """At any depth of a protobuf message."""
    if isinstance(message, wanted):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _parts_of_type(part, wanted)
