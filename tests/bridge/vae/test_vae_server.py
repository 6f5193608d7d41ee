"""The VAE nodes in a real ComfyUI server."""

import pytest
import torch
from PIL import Image

from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.server import running_server
from comfyui_tensorrt_anvil.benchmarks.vae_weights import random_vae
from comfyui_tensorrt_anvil.export.validate import relative_error

from support import TOLERANCE
from support.vaes import pictures


@pytest.mark.parametrize(
    ("flags", "kind", "dtype"),
    [
        (("--cpu",), "wan", torch.float32),
        pytest.param(("--cpu",), "seedvr2", torch.float32, marks=pytest.mark.full),  # at its full width
        pytest.param((), "sd", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param((), "seedvr2", torch.float16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.full_on_gpu
def test_export_load_and_accelerate_through_the_prompt_queue(comfyui, empty_cache, tmp_path, flags, kind, dtype):
    save(random_vae(kind), tmp_path / "models" / "vae" / "vae.safetensors")
    first, *rest = (
        Image.fromarray((frame * 255).byte().numpy()) for frame in pictures(5 if kind == "seedvr2" else 1, 32, 48)
    )
    (tmp_path / "input").mkdir()
    first.save(tmp_path / "input" / "clip.png", save_all=bool(rest), append_images=rest)
    loader = node("VAELoader", vae_name="vae.safetensors")

    def round_trip(**graph):
        vae = ("vae", 0)
        return {
            "pixels": node("LoadImage", image="clip.png"),
            "encoded": node("VAEEncode", pixels=("pixels", 0), vae=vae),
            "decoded": node("VAEDecodeTiled", samples=("encoded", 0), vae=vae, tile_size=256, overlap=64,
                            temporal_size=64, temporal_overlap=8),
            "again": node("VAEEncode", pixels=("decoded", 0), vae=vae),
            "save": node("SaveLatent", samples=("again", 0), filename_prefix="latents/vae"),
            **graph,
        }  # fmt: skip

    with running_server(tmp_path, flags) as server:
        expected = server.latent(server.run(round_trip(vae=loader)))
        export = node("AnvilExportVAE", vae=("loader", 0), filename_prefix="anvil", tile="256")
        linked = node("AnvilLoadVAE", vae=("loader", 0), encoder=("export", 0), decoder=("export", 0))
        accelerated = node("AnvilAccelerateVAE", vae=("loader", 0), tile="256")
        for graph in ({"export": export, "vae": linked}, {"vae": accelerated}):
            outcome = server.run(round_trip(loader=loader, **graph))
            # Three passes through the VAE, whose errors add up.
            assert relative_error(server.latent(outcome), expected) < 3 * TOLERANCE[dtype]
            said = " ".join(outcome.texts["vae"])
            assert "On the engine: encoder" in said and "On the engine: decoder" in said and "in PyTorch" not in said
            assert outcome.records["vae"]["speed_up"] > 0
        assert "Building an engine" in said

        inputs = server.request("/object_info/AnvilLoadVAE")["AnvilLoadVAE"]["input"]["optional"]
        _, _, name = inputs["decoder"][1]["options"]
        (tmp_path / "models" / "tensorrt" / name).unlink()
        with pytest.raises(RuntimeError, match="value_not_in_list"):
            server.run(round_trip(loader=loader, vae=node("AnvilLoadVAE", vae=("loader", 0), decoder=name)))
        assert name in server.run({"loader": loader, "export": export}).outputs["export"]["text"][0]
        assert (tmp_path / "models" / "tensorrt" / name).is_file()
