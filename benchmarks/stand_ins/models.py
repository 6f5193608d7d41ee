"""Network configurations: at full size for benchmarks, and narrow for tests."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Model:
    config_class: str  # in comfy.supported_models
    full: dict[str, Any]
    narrowed: dict[str, Any]
    pixels: int = 1024  # the side that the real model is made for
    markers: dict[str, float] = field(default_factory=dict)  # keys that ComfyUI's detection looks for
    detectable: bool = True  # False if ComfyUI reads the full configuration from a real file's metadata

    @property
    def narrow(self) -> dict[str, Any]:
        return {**self.full, **self.narrowed}


_UNET = {
    "use_checkpoint": False,
    "image_size": 32,
    "use_spatial_transformer": True,
    "legacy": False,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "adm_in_channels": None,
    "use_temporal_attention": False,
    "use_temporal_resblock": False,
}
_SD15 = {
    **_UNET,
    "channel_mult": [1, 2, 4, 4],
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [1, 1, 1, 1, 1, 1, 0, 0],
    "transformer_depth_output": [1] * 9 + [0] * 3,
    "transformer_depth_middle": 1,
    "use_linear_in_transformer": False,
    "context_dim": 768,
}
_NARROW_SD15 = {
    "model_channels": 128,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 0],
    "transformer_depth_output": [1, 0, 0, 0],
    "context_dim": 64,
}
_SDXL = {
    **_UNET,
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    "transformer_depth_middle": 10,
    "use_linear_in_transformer": True,
    "context_dim": 2048,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
}
_NARROW_SDXL = {
    "model_channels": 64,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [0, 2],
    "transformer_depth_output": [0, 0, 0, 0],
    "transformer_depth_middle": 1,
    "context_dim": 96,
    "adm_in_channels": 1568,
}
_FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "hidden_size": 3072,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "mlp_ratio": 4.0,
    "context_in_dim": 4096,
    "vec_in_dim": 768,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "txt_ids_dims": [],
    "qkv_bias": True,
    "guidance_embed": True,
}
_NARROW_FLUX = {
    "hidden_size": 256,
    "num_heads": 2,
    "depth": 2,
    "depth_single_blocks": 2,
    "context_in_dim": 64,
    "vec_in_dim": 32,
}
_FLUX2_KLEIN = {
    **_FLUX,
    "image_model": "flux2",
    "in_channels": 128,
    "out_channels": 128,
    "patch_size": 1,
    "depth": 5,
    "depth_single_blocks": 20,
    "mlp_ratio": 3.0,
    "context_in_dim": 7680,
    "vec_in_dim": None,
    "axes_dim": [32, 32, 32, 32],
    "theta": 2000,
    "txt_ids_dims": [3],
    "qkv_bias": False,
    "guidance_embed": False,
    "global_modulation": True,
    "mlp_silu_act": True,
    "ops_bias": False,
    "default_ref_method": "index",
    "ref_index_scale": 10.0,
}

_SD2 = {**_SD15, "use_linear_in_transformer": True, "context_dim": 1024}
_REFINER = {
    **_SDXL,
    "model_channels": 384,
    "channel_mult": [1, 2, 4, 4],
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [0, 0, 4, 4, 4, 4, 0, 0],
    "transformer_depth_output": [0, 0, 0, 4, 4, 4, 4, 4, 4, 0, 0, 0],
    "transformer_depth_middle": 4,
    "context_dim": 1280,
    "adm_in_channels": 2560,
}
_SSD1B = {
    **_SDXL,
    "transformer_depth": [0, 0, 2, 2, 4, 4],
    "transformer_depth_output": [0, 0, 0, 1, 1, 2, 10, 4, 4],
    "transformer_depth_middle": -1,
}
_SVD = {
    **_SD2,
    "in_channels": 8,
    "num_classes": "sequential",
    "adm_in_channels": 768,
    "use_temporal_attention": True,
    "use_temporal_resblock": True,
    "extra_ff_mix_layer": True,
    "use_spatial_context": True,
    "merge_strategy": "learned_with_images",
    "merge_factor": 0.0,
    "video_kernel_size": [3, 1, 1],
}
_NARROW_SVD = {
    **_NARROW_SD15,
    "model_channels": 64,
    "transformer_depth_output": [0] * 4,
    "transformer_depth_middle": -1,
}


def _sd3(depth: int, context_width: int = 4096, side: int = 192, **others: Any) -> dict[str, Any]:
    embedder = {"target": "torch.nn.Linear", "params": {"in_features": context_width, "out_features": 64 * depth}}
    shape = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "input_size": None, "adm_in_channels": 2048}
    positions = {"num_patches": side**2, "pos_embed_max_size": side, "pos_embed_scaling_factor": None}
    return {**shape, **positions, "depth": depth, "context_embedder_config": embedder, **others}


_AURAFLOW = {"max_seq": 96**2, "cond_seq_dim": 2048, "n_double_layers": 4, "n_layers": 36}
_NARROW_AURAFLOW = {
    "max_seq": 8**2,
    "n_double_layers": 1,
    "n_layers": 2,
    "dim": 512,
    "global_conddim": 512,
    "n_heads": 2,
}
_ANIMA = {
    "image_model": "anima",
    "max_img_h": 240,
    "max_img_w": 240,
    "max_frames": 128,
    "in_channels": 16,
    "out_channels": 16,
    "patch_spatial": 2,
    "patch_temporal": 1,
    "model_channels": 2048,
    "num_blocks": 28,
    "num_heads": 16,
    "pos_emb_cls": "rope3d",
    "use_adaln_lora": True,
    "crossattn_emb_channels": 1024,
}
_WAN = {
    "image_model": "wan2.1",
    "model_type": "t2v",
    "dim": 1536,
    "num_heads": 12,
    "ffn_dim": 8960,
    "num_layers": 30,
    "in_dim": 16,
    "out_dim": 16,
    "text_dim": 4096,
}
_WAN_14B = {**_WAN, "dim": 5120, "num_heads": 40, "ffn_dim": 13824, "num_layers": 40}
_WAN_5B = {**_WAN, "dim": 3072, "num_heads": 24, "ffn_dim": 14336, "in_dim": 48, "out_dim": 48}
_NARROW_WAN = {"dim": 256, "num_heads": 2, "ffn_dim": 512, "num_layers": 2, "text_dim": 64}
_QWEN = {"image_model": "qwen_image", "in_channels": 64, "num_layers": 60, "joint_attention_dim": 3584}
_NARROW_QWEN = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64}
_Z_IMAGE = {
    "image_model": "lumina2",
    "patch_size": 2,
    "in_channels": 16,
    "dim": 3840,
    "cap_feat_dim": 2560,
    "n_layers": 30,
    "n_heads": 30,
    "n_kv_heads": 30,
    "qk_norm": True,
    "axes_dims": [32, 48, 48],
    "axes_lens": [1536, 512, 512],
    "rope_theta": 256.0,
    "ffn_dim_multiplier": 8 / 3,
    "z_image_modulation": True,
    "time_scale": 1000.0,
    "pad_tokens_multiple": 32,
}
_NARROW_Z_IMAGE = {"dim": 256, "cap_feat_dim": 64, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
_PIXART = {
    "image_model": "pixart_alpha",
    "depth": 28,
    "hidden_size": 1152,
    "num_heads": 16,
    "micro_condition": False,
    "input_size": 128,
    "pe_interpolation": 2,
}
_CHROMA = {
    **{name: value for name, value in _FLUX.items() if name != "guidance_embed"},
    "image_model": "chroma",
    "in_channels": 64,
    "out_channels": 64,
    "vec_in_dim": None,
    "in_dim": 64,
    "out_dim": 3072,
    "hidden_dim": 5120,
    "n_layers": 5,
}
_NARROW_CHROMA = {**_NARROW_FLUX, "vec_in_dim": None, "out_dim": 256, "hidden_dim": 128, "n_layers": 2}
_HUNYUAN_VIDEO_15 = {
    "image_model": "hunyuan_video",
    "in_channels": 65,
    "out_channels": 32,
    "patch_size": [1, 1, 1],
    "hidden_size": 2048,
    "num_heads": 16,
    "depth": 54,
    "depth_single_blocks": 0,
    "mlp_ratio": 4.0,
    "context_in_dim": 3584,
    "vec_in_dim": None,
    "vision_in_dim": 1152,
    "axes_dim": [16, 56, 56],
    "theta": 256,
    "qkv_bias": True,
    "guidance_embed": False,
    "byt5": True,
    "meanflow": False,
    "meanflow_sum": True,
    "use_cond_type_embedding": True,
}
_NARROW_HUNYUAN_VIDEO = {"hidden_size": 256, "num_heads": 2, "depth": 2, "context_in_dim": 64, "vision_in_dim": 64}
_HIDREAM = {
    "image_model": "hidream",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "num_attention_heads": 20,
    "num_layers": 16,
    "num_single_layers": 32,
    "axes_dims_rope": [64, 32, 32],
    "caption_channels": [4096, 4096],
    "text_emb_dim": 2048,
    "llama_layers": [min(layer, 31) for layer in range(48)],
}
_NARROW_HIDREAM = {
    "num_attention_heads": 2,
    "num_layers": 2,
    "num_single_layers": 2,
    "caption_channels": [64, 64],
    "text_emb_dim": 32,
    "llama_layers": [0, 1, 2, 2],
}
_KREA2 = {"image_model": "krea2", "features": 6144, "heads": 48, "kvheads": 12, "layers": 28, "txtdim": 2560}
_NARROW_KREA2 = {"features": 256, "heads": 4, "kvheads": 2, "layers": 2, "txtdim": 64, "txtheads": 2, "txtkvheads": 2}
_VACE = {**_WAN, "model_type": "vace", "vace_in_dim": 96, "vace_layers": 15}
_ANIMATE = {**_WAN_14B, "model_type": "animate", "in_dim": 36}
_H3 = {"image_model": "minimax_h3", "hidden_size": 5376, "num_attention_heads": 56, "num_layers": 50, "text_dim": 5120}
_NARROW_H3 = {
    "hidden_size": 192,
    "num_attention_heads": 2,
    "num_layers": 2,
    "text_dim": 64,
    "ffn_hidden_size": 512,
    "time_embed_hidden_size": 192,
    "time_embed_dim": 96,
}
_LTXV = {"image_model": "ltxv", "num_attention_heads": 32, "cross_attention_dim": 2048, "num_layers": 28}
_NARROW_LTXV = {
    "num_attention_heads": 4,
    "attention_head_dim": 64,
    "cross_attention_dim": 256,
    "num_layers": 2,
    "caption_channels": 64,
}


def _ltx2(heads: int, depth: int, connector_depth: int) -> dict[str, Any]:
    """As of version 2.3, which gates its attention and modulates the prompt."""
    return {
        "image_model": "ltxav",
        "num_layers": depth,
        "num_attention_heads": heads,
        "attention_head_dim": 128,
        "cross_attention_dim": heads * 128,
        "audio_num_attention_heads": heads,
        "audio_cross_attention_dim": heads * 64,
        "connector_num_layers": connector_depth,
        "connector_num_attention_heads": heads,
        "audio_connector_attention_head_dim": 64,
        "connector_apply_gated_attention": True,
        "apply_gated_attention": True,
        "cross_attention_adaln": True,
        "caption_proj_before_connector": True,
        "caption_projection_first_linear": False,
        "rope_type": "split",
        "frequencies_precision": "float64",
        "use_middle_indices_grid": True,
        "causal_temporal_positioning": True,
        "av_ca_timestep_scale_multiplier": 1000.0,
    }


_SEEDVR2 = {
    "image_model": "seedvr2",
    "vid_dim": 2560,
    "heads": 20,
    "num_layers": 32,
    "norm_eps": 1e-5,
    "mlp_type": "swiglu",
    "vid_out_norm": True,
}
# Its blocks come in pairs, with plain and shifted windows. The later ones share weights between video and text.
_NARROW_SEEDVR2 = {"vid_dim": 256, "heads": 2, "num_layers": 4, "mm_layers": 2}

MODELS = {
    "sd15": Model("SD15", _SD15, _NARROW_SD15, pixels=512),
    "sd15_inpaint": Model("SD15", {**_SD15, "in_channels": 9}, _NARROW_SD15, pixels=512),
    "sd15_pix2pix": Model("SD15_instructpix2pix", {**_SD15, "in_channels": 8}, _NARROW_SD15, pixels=512),
    "sd2": Model("SD20", _SD2, _NARROW_SD15, pixels=768),
    "sdxl": Model("SDXL", _SDXL, _NARROW_SDXL),
    "sdxl_v": Model("SDXL", _SDXL, _NARROW_SDXL, markers={"v_pred": 0, "ztsnr": 0}),
    "sdxl_edm": Model("SDXL", _SDXL, _NARROW_SDXL, markers={"edm_mean": 0, "edm_std": 1}),
    "sdxl_refiner": Model("SDXLRefiner", _REFINER, {**_NARROW_SDXL, "adm_in_channels": 1312}),
    "ssd1b": Model("SSD1B", _SSD1B, {**_NARROW_SDXL, "transformer_depth_middle": -1}),
    "svd": Model("SVD_img2vid", _SVD, _NARROW_SVD, pixels=576),
    "sd3": Model("SD3", _sd3(24), _sd3(2, 64)),
    "sd35_medium": Model(
        "SD3",
        _sd3(24, side=384, qk_norm="rms", x_block_self_attn_layers=list(range(13))),
        _sd3(2, 64, x_block_self_attn_layers=[0]),
    ),
    "sd35_large": Model("SD3", _sd3(38, qk_norm="rms"), _sd3(2, 64)),
    "auraflow": Model("AuraFlow", _AURAFLOW, _NARROW_AURAFLOW),
    "flux": Model("Flux", _FLUX, _NARROW_FLUX),
    "flux_shallow": Model("Flux", {**_FLUX, "depth": 5, "depth_single_blocks": 10}, _NARROW_FLUX),
    "flux_schnell": Model("FluxSchnell", {**_FLUX, "guidance_embed": False}, _NARROW_FLUX),
    "flux_fill": Model("FluxInpaint", {**_FLUX, "in_channels": 96}, _NARROW_FLUX),
    "flux2": Model("Flux2", _FLUX2_KLEIN, {**_NARROW_FLUX, "vec_in_dim": None}),
    "anima": Model("Anima", _ANIMA, {"model_channels": 256, "num_blocks": 2, "num_heads": 2}),
    "wan": Model("WAN21_T2V", _WAN, _NARROW_WAN, pixels=480),
    "wan21_i2v": Model("WAN21_I2V", {**_WAN_14B, "model_type": "i2v", "in_dim": 36}, _NARROW_WAN, pixels=480),
    "wan22_i2v": Model("WAN21_T2V", {**_WAN_14B, "in_dim": 36}, _NARROW_WAN, pixels=480),
    "wan22_5b": Model("WAN22_T2V", _WAN_5B, _NARROW_WAN, pixels=704),
    "qwen_image": Model("QwenImage", _QWEN, _NARROW_QWEN),
    "qwen_edit_2511": Model("QwenImage", {**_QWEN, "default_ref_method": "index_timestep_zero"}, _NARROW_QWEN),
    "z_image": Model("ZImage", _Z_IMAGE, _NARROW_Z_IMAGE),
    # These have no declaration in arch/.
    "pixart": Model("PixArtAlpha", _PIXART, {"depth": 2, "hidden_size": 128, "num_heads": 2, "caption_channels": 64}),
    "chroma": Model("Chroma", _CHROMA, _NARROW_CHROMA),
    "hunyuan_video15": Model("HunyuanVideo15", _HUNYUAN_VIDEO_15, _NARROW_HUNYUAN_VIDEO, pixels=480),
    "hidream": Model("HiDream", _HIDREAM, _NARROW_HIDREAM),
    "krea2": Model("Krea2", _KREA2, _NARROW_KREA2),
    "wan_vace": Model("WAN21_Vace", _VACE, {**_NARROW_WAN, "num_layers": 3, "vace_layers": 3}, pixels=480),
    # It has a face block for every five blocks.
    "wan_animate": Model("WAN22_Animate", _ANIMATE, {**_NARROW_WAN, "num_layers": 5}, pixels=480),
    "h3": Model("MiniMaxH3", _H3, _NARROW_H3, pixels=768),
    "h3_shallow": Model("MiniMaxH3", {**_H3, "num_layers": 4}, _NARROW_H3, pixels=768),
    "ltxv": Model("LTXV", _LTXV, _NARROW_LTXV, pixels=512),
    "ltx2": Model("LTXAV", _ltx2(32, 48, 8), _ltx2(2, 2, 2), pixels=704, detectable=False),
    "ltx2_shallow": Model("LTXAV", _ltx2(32, 4, 2), _ltx2(2, 2, 2), pixels=704, detectable=False),
    "seedvr2": Model("SeedVR2", _SEEDVR2, _NARROW_SEEDVR2, markers={"blocks.31.mlp.all.proj_in_gate.weight": 0}),
}
