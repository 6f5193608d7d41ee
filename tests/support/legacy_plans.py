"""Plans with the earlier packs' tensor names, traced as they trace them: the whole network, weights and all."""

import functools
import io
import os
import re
import warnings
from pathlib import Path

import comfy.model_management
import filelock
import onnx
import torch

from comfyui_tensorrt_anvil.benchmarks.random_weights import random_checkpoint, save
from comfyui_tensorrt_anvil.bridge import folders
from comfyui_tensorrt_anvil.export.meta_model import PlainOps
from comfyui_tensorrt_anvil.export.trace.attention import plain_attention_in, plain_options
from comfyui_tensorrt_anvil.export.trace.decompositions import Decompositions
from comfyui_tensorrt_anvil.runtime.backends.trt_library import load_library

from . import checkpoint as random_file
from . import load_file, model_folder, run_node, unique

ORIGINAL = {"x": "x", "timestep": "timesteps", "context": "context", "y": "y", "guidance": "guidance", "output": "h"}
REFORGE = {**ORIGINAL, "x": "latent", "timestep": "timestep", "y": "vector_cond", "output": "output"}
_PREDICT_NOISE = ("sd15", "sd15_inpaint", "sd15_pix2pix", "sdxl", "sdxl_refiner")
SHORT = {**ORIGINAL, "x": "cx", "timestep": "t", "context": "ctx"}


def load(kind):
    return load_file(checkpoint(kind))


def checkpoint(kind, seed=0):
    """A UNet also passes its input on, as a trained one that predicts noise does, unless it is for v-prediction."""
    if kind not in _PREDICT_NOISE:
        return random_file(kind, seed)
    path = model_folder("diffusion_models") / f"{kind}-{seed}-predicting-noise.safetensors"
    with filelock.FileLock(Path(os.environ["ANVIL_TEST_BASE"]) / f"{path.name}.lock"):
        return path if path.exists() else save(_passing_on(random_checkpoint(kind, seed)), path)


def _passing_on(weights):
    """Through the outermost skip connection, with both signs, as silu(x) - silu(-x) is x."""
    first, last = weights["input_blocks.0.0.weight"], weights["out.2.weight"]
    skip = weights[max(name for name in weights if re.fullmatch(r"output_blocks.*skip_connection\.weight", name))]
    for channel in range(8):
        sign = 1 if channel < 4 else -1
        first[channel] = 0
        first[channel, channel % 4, 1, 1] = sign
        skip[channel, channel - len(first)] = 30
        last[channel % 4, channel, 1, 1] += sign
    return weights


@functools.cache
def plain_network(kind):
    model = load(kind).model
    network = model.diffusion_model
    with torch.inference_mode(False):
        config = {**model.model_config.unet_config, "dtype": torch.float32}
        with torch.device("meta") if kind != "anima" else torch.device("cpu"):  # Anima has buffers to compute
            plain = type(network)(**config, operations=PlainOps).eval().requires_grad_(False)
        weights = {name: weight.detach().float().cpu().clone() for name, weight in network.state_dict().items()}
        plain.load_state_dict(weights, assign=True)
    return plain


class _Whole(torch.nn.Module):
    def __init__(self, network, arguments, constants):
        super().__init__()
        self.network, self.arguments, self.constants = network, arguments, constants

    def forward(self, first, second, *others):
        with Decompositions():
            return self.network(first, second, **dict(zip(self.arguments[2:], others, strict=True)), **self.constants)


def _trace(network, examples, dynamic=None, **constants):
    file = io.BytesIO()
    with torch.inference_mode(False), torch.no_grad(), plain_attention_in(network), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Whole(network, list(examples), constants).eval(),
            tuple(examples.values()),
            file,
            dynamo=False,
            input_names=list(examples),
            output_names=["output"],
            dynamic_axes=dynamic,
            opset_version=17,
        )
    return file.getvalue()


@functools.cache
def _graph(kind, rows, cells, tokens, frames):
    config = load(kind).model.model_config.unet_config
    widths = {**config, **config.get("context_embedder_config", {}).get("params", {})}
    keys = ("context_dim", "context_in_dim", "in_features", "cond_seq_dim", "crossattn_emb_channels")
    count = rows or 2
    shapes = {
        "x": (count, config.get("in_channels", 4), *[1] * (kind == "anima"), cells or 16, cells or 16),
        "timestep": (count,),
        "context": (count, tokens or 77, next(widths[key] for key in keys if key in widths)),
    }
    if pooled := config.get("vec_in_dim") or config.get("adm_in_channels"):
        shapes["y"] = (count, pooled)
    if config.get("guidance_embed"):
        shapes["guidance"] = (count,)
    dynamic = {name: {} if rows else {0: "rows"} for name in shapes}
    dynamic["x"].update({} if cells else {2: "height", 3: "width"})
    dynamic["context"].update({} if tokens else {1: "tokens"})
    constants = {"transformer_options": plain_options(), **({"num_video_frames": frames} if frames else {})}
    examples = {name: torch.zeros(shape) for name, shape in shapes.items()}
    return _trace(plain_network(kind), examples, dynamic, **constants)


def onnx_plan(kind, names=ORIGINAL, rows=None, cells=None, tokens=None, frames=None):
    """A size that is None is dynamic."""
    model = onnx.load_model_from_string(_graph(kind, rows, cells, tokens, frames))
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    for node in model.graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        # TensorRT narrows the float64 of Flux's RoPE, where ONNX Runtime refuses to mix the two.
        for tensor in (attribute.t for attribute in node.attribute if attribute.t.data_type == onnx.TensorProto.DOUBLE):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("float32")))
        # This exporter passes on movedim's negative axes, which ONNX does not allow.
        for order in node.attribute if node.op_type == "Transpose" else ():
            order.ints[:] = [axis % len(order.ints) for axis in order.ints]
        for target in node.attribute if node.op_type == "Cast" else ():
            target.i = onnx.TensorProto.FLOAT if target.i == onnx.TensorProto.DOUBLE else target.i
    return model.SerializeToString()


def text_adapter():
    adapter = plain_network("anima").llm_adapter
    examples = {
        "source_hidden_states": torch.zeros(1, 5, 1024),
        "target_input_ids": torch.zeros(1, 7, dtype=torch.int64),
        "target_attention_mask": torch.ones(1, 1, 7, 7),
        "source_attention_mask": torch.ones(1, 1, 7, 5),
    }
    axes = [{1: "source"}, {1: "target"}, {2: "target", 3: "target"}, {2: "target", 3: "source"}]
    return _trace(adapter, examples, dict(zip(examples, axes, strict=True)))


def weight_map(kind, plan):
    """By value, as the exporter renames a matrix when it transposes it."""
    initializers = onnx.load_model_from_string(plan).graph.initializer
    by_value = {onnx.numpy_helper.to_array(tensor).tobytes(): tensor for tensor in initializers}
    tables = {"weights_name": {}, "weights_shape": {}}
    for name, weight in plain_network(kind).state_dict().items():
        for transposed, values in ((True, weight.numpy().T), (False, weight.numpy())):
            if (tensor := by_value.get(values.tobytes())) is not None:
                tables["weights_name"][f"diffusion_model.{name}"] = tensor.name
                tables["weights_shape"][f"diffusion_model.{name}"] = [list(tensor.dims), transposed]
    return tables


def tensorrt_plan(graph, shapes=None, refit=False):
    """With TensorRT's parser and plain REFIT, as Reforge builds it. `shapes` are the ranges of dynamic inputs."""
    library = load_library("tensorrt_rtx")
    trt, device = library.trt, comfy.model_management.get_torch_device()
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, library.logger), builder.create_builder_config()
    library.check(parser.parse(graph), "parse the graph")
    on_gpu = device.type == "cuda"
    library.configure(config, torch.cuda.get_device_capability(device) if on_gpu else None, on_gpu, has_fp8=False)
    if shapes:
        profile = builder.create_optimization_profile()
        for name, ends in shapes.items():
            profile.set_shape(name, *ends)
        config.add_optimization_profile(profile)
    if refit:
        config.set_flag(trt.BuilderFlag.REFIT)
    return bytes(memoryview(library.check(builder.build_serialized_network(network, config), "build the plan")))


def installed(content, suffix=".engine"):
    """The file's name in models/tensorrt."""
    path = folders.export_folder() / "earlier" / (unique("plan") + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return folders.engine_name(path)


def original_loader(name, model_type):
    return run_node("TensorRTLoader", unet_name=name, model_type=model_type)


def reforge_loader(name, model_type):
    return run_node("TensorRTLoaderNode", model_path=name, model_type=model_type)
