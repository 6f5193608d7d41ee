"""A node for a test's server. From a sampler's second call on, it changes the narrow SD1.5 around ComfyUI's patches."""

import contextlib

import torch


def set_weight(path, key, make):
    def change(undo, network):
        layer = network.get_submodule(path)
        value = make(layer)
        undo.callback(setattr, layer, key, getattr(layer, key))
        setattr(layer, key, None if value is None else torch.nn.Parameter(value.to(layer.weight)))

    return change


def hide_layer(undo, network):
    vars(network)["out"] = lambda features: -network._modules["out"](features)
    undo.callback(vars(network).pop, "out")


CHANGES = {
    "added bias": set_weight(
        "input_blocks.1.1.transformer_blocks.0.attn1.to_v",
        "bias",
        lambda layer: torch.linspace(-50, 50, layer.out_features),
    ),
    "removed bias": set_weight("out.0", "bias", lambda layer: None),
    # Dynamic VRAM keeps a small weight on the GPU, and a large one in its pages.
    "replaced small weight": set_weight("out.0", "weight", lambda layer: -layer.weight),
    "replaced large weight": set_weight("input_blocks.1.0.out_layers.3", "weight", lambda layer: -40 * layer.weight),
    "hidden layer": hide_layer,
}


class Meddle:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "change": (list(CHANGES),)}}

    def execute(self, model, change):
        def wrapper(apply_model, args):
            with contextlib.ExitStack() as undo:
                if args["timestep"][0] < args["c"]["transformer_options"]["sample_sigmas"][0]:
                    CHANGES[change](undo, model.model.diffusion_model)
                return apply_model(args["input"], args["timestep"], **args["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(wrapper)
        return (model,)


NODE_CLASS_MAPPINGS = {"Meddle": Meddle}
