"""ComfyUI's real ControlNets, narrow and random."""

import comfy.cldm.cldm
import comfy.cldm.dit_embedder
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.ops
import comfy.t2i_adapter.adapter
import torch

from . import SIDE, node_outputs, prompt


def controlnet_for(model, **settings):
    config, dtype = dict(model.model.model_config.unet_config), model.model.get_dtype_inference()
    config.update(dtype=dtype, operations=comfy.ops.manual_cast, **settings)
    if config.get("image_model") == "flux":
        network = comfy.ldm.flux.controlnet.ControlNetFlux(**config, latent_input=False)
        extra = ["y", "guidance"]
    else:
        del config["out_channels"]
        network, extra = comfy.cldm.cldm.ControlNet(**config, hint_channels=3), ["y"]
    return comfy.controlnet.ControlNet(randomized(network), load_device=model.load_device, extra_conds=extra)


def union_controlnet_for(model):
    """ComfyUI makes the parts that merge its hints 320 wide, whatever the model's width."""
    control = controlnet_for(model, union_controlnet_num_control_type=6)
    network, settings = control.control_model, {"dtype": control.control_model.dtype}
    width, operations = network.model_channels, comfy.ops.manual_cast
    network.task_embedding = torch.nn.Parameter(torch.empty(6, width, **settings))
    network.transformer_layes[0] = comfy.cldm.cldm.ResBlockUnionControlnet(width, 4, operations=operations, **settings)
    network.spatial_ch_projs = operations.Linear(width, width, **settings)
    randomized(network)
    return control


def sd35_controlnet_for(model, double_y_emb):
    """Stability's kind, which copies the model's y_embedder, or else its x_embedder."""
    network = comfy.cldm.dit_embedder.ControlNetEmbedder(
        img_size=None,
        patch_size=2,
        in_chans=16,
        attention_head_dim=64,
        num_attention_heads=model.model.diffusion_model.hidden_size // 64,
        adm_in_channels=2048,
        num_layers=1,
        main_model_double=len(model.model.diffusion_model.joint_blocks),
        double_y_emb=double_y_emb,
        device="cpu",
        dtype=model.model.get_dtype_inference(),
        operations=comfy.ops.manual_cast,
    )
    control = comfy.controlnet.ControlNetSD35(randomized(network), compression_ratio=1, load_device=model.load_device)
    control.preprocess_image = lambda image: image.repeat(1, 6, 1, 1)[:, :16]  # in the place of a VAE
    return control


def t2i_adapter_for(model):
    """For the narrow SD1.5, whose third block is at half the latent's size."""
    network = comfy.t2i_adapter.adapter.Adapter([128], nums_rb=1, cin=192, ksize=1, sk=True, xl=False)
    return comfy.controlnet.T2IAdapter(randomized(network), 3, 4, "nearest-exact", model.load_device)


def randomized(network):
    generator = torch.Generator().manual_seed(3)
    for name, weight in network.requires_grad_(False).named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        weight.copy_(values * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1 * values + name.endswith("weight"))
    return network


class Residuals(comfy.controlnet.ControlBase):
    """A control that gives fixed residuals, as a T2I-Adapter does. Each is a shape for one row, or None."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes = shapes

    def get_control(self, x, t, cond, batched_number, transformer_options):
        generator = torch.Generator().manual_seed(4)
        control = {
            group: [shape and torch.randn(1, *shape, generator=generator).to(x.device) for shape in shapes]
            for group, shapes in self.shapes.items()
        }
        return self.control_merge(control, None, None)

    def copy(self):
        copy = Residuals(self.shapes)
        self.copy_to(copy)
        return copy


def controlled(model, control, start=0.0, end=1.0):
    """`sample`'s arguments for both prompts under this control."""
    positive, negative = node_outputs(
        "ControlNetApplyAdvanced",
        positive=prompt(model, 1),
        negative=prompt(model, 2),
        control_net=control,
        image=torch.rand(1, SIDE, SIDE, 3, generator=torch.Generator().manual_seed(5)),
        strength=1.0,
        start_percent=start,
        end_percent=end,
    )
    return {"positive": positive, "negative": negative}
