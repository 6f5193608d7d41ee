"""The upscaler and the interpolator in a real ComfyUI server."""

import numpy
import pytest
from PIL import Image

from comfyui_tensorrt_anvil.benchmarks.image_weights import random_interpolator, random_upscaler
from comfyui_tensorrt_anvil.benchmarks.prompts import node
from comfyui_tensorrt_anvil.benchmarks.random_weights import save
from comfyui_tensorrt_anvil.benchmarks.server import running_server

from support import slow
from support.pictures import photos


@pytest.mark.parametrize("flags", [slow(("--cpu",)), pytest.param((), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_both_save_comfyuis_pictures_and_report_in_each_prompt(comfyui, tmp_path, flags):
    save(random_upscaler("compact"), tmp_path / "models" / "upscale_models" / "up.safetensors")
    save(random_interpolator("rife"), tmp_path / "models" / "frame_interpolation" / "rife.safetensors")
    first, *rest = (Image.fromarray((frame * 255).byte().numpy()) for frame in photos(2, 64, 96))
    (tmp_path / "input").mkdir()
    first.save(tmp_path / "input" / "clip.png", save_all=True, append_images=rest)

    def run(multiplier, is_accelerated):
        graph = {
            "clip": node("LoadImage", image="clip.png"),
            "rife": node("FrameInterpolationModelLoader", model_name="rife.safetensors"),
            "up": node("UpscaleModelLoader", model_name="up.safetensors"),
            "fast_rife": node("AnvilAccelerateInterpolator", interp_model=("rife", 0), on_unsupported="error"),
            "fast_up": node("AnvilAccelerateUpscaler", upscale_model=("up", 0), on_unsupported="error"),
        }
        rife, up = ((f"{'fast_' * is_accelerated}{name}", 0) for name in ("rife", "up"))
        graph["frames"] = node("FrameInterpolate", interp_model=rife, images=("clip", 0), multiplier=multiplier)
        graph["large"] = node("ImageUpscaleWithModel", upscale_model=up, image=("frames", 0))
        outcome = server.run({**graph, "save": node("SaveImage", images=("large", 0), filename_prefix="frame")})
        files = (tmp_path / "output" / each["filename"] for each in outcome.outputs["save"]["images"])
        return numpy.stack([numpy.array(Image.open(each), dtype=int) for each in files]), outcome.records

    with running_server(tmp_path, flags) as server:
        for multiplier in (2, 3):
            expected, _ = run(multiplier, False)
            actual, records = run(multiplier, True)
            assert actual.shape == (multiplier + 1, 256, 384, 3) and abs(actual - expected).max() <= 2
            assert all(
                records[each]["pytorch_share"] == 0 < records[each]["speed_up"] for each in ("fast_rife", "fast_up")
            )
