"""The steps of an export, one at a time."""

from comfyui_tensorrt_anvil.arch import architecture_of
from comfyui_tensorrt_anvil.bridge.exporting import ExportSettings
from comfyui_tensorrt_anvil.export.meta_model import make_meta_model, weights_of
from comfyui_tensorrt_anvil.export.spec import GraphSpec
from comfyui_tensorrt_anvil.runtime.cut_program import Multiply, Program

from . import SIDE


def spec_for(model, dtype, **settings):
    network, config = model.model.diffusion_model, model.model.model_config.unet_config
    export = ExportSettings(**{"filename_prefix": "", "width": SIDE, "height": SIDE, "batch_size": 2, **settings})
    architecture = architecture_of(model.model, network, export.controlnet)
    meta_model = make_meta_model(type(network), config, dtype)
    return GraphSpec(architecture, meta_model, dtype, export.profile(architecture), weights_of(meta_model))


def true_weights(model, spec):
    own = weights_of(model.model.diffusion_model)
    return {name: own[name].detach().to("cpu", layout.dtype) for name, layout in spec.weights.items()}


def program_of(fast):
    return Program.from_tensor(fast.engine.bundle.section("plan")["program"])


def products_of(fast):
    return [step for step in program_of(fast).steps if isinstance(step, Multiply)]
