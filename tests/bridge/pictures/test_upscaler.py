"""AnvilAccelerateUpscaler, in ComfyUI's own upscale node."""

import comfy.model_management
import comfy.utils
import pytest
import torch
from spandrel.architectures import HAT, RCAN, OmniSR, SCUNet

from comfyui_tensorrt_anvil.benchmarks.image_weights import UPSCALERS, random_upscaler
from comfyui_tensorrt_anvil.bridge.pictures.upscaler import Upscaler

from support import restart, run_node, slow, slow_except
from support.pictures import load_upscaler, photos, upscale

LEVEL = 1 / 255


def accelerated(model, backend, **settings):
    settings = {"on_unsupported": "error", **settings}
    return run_node("AnvilAccelerateUpscaler", upscale_model=model, backend=backend, **settings)


def assert_same_picture(fast, model, image, share=1):
    actual, expected = upscale(fast, image), upscale(model, image)
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)
    assert (actual - expected).abs().max() < (2 * LEVEL if model.patcher.load_device.type == "cuda" else 1e-4)
    assert fast.engines.report.share == pytest.approx(share, abs=1e-3)
    return actual


def plans(cache):
    return sorted(cache.glob("*.plan"))


@pytest.mark.parametrize("kind", slow_except(UPSCALERS, "esrgan", "span", "realplksr", "swinir"))
def test_each_architecture_matches_and_leaves_its_input_alone(kind, backend):
    model, image = load_upscaler(kind), photos(2, 21, 38)
    before = upscale(model, image)
    assert_same_picture(accelerated(model, backend), model, image)
    assert torch.equal(upscale(model, image), before)


OTHERS = {
    "rcan": lambda: RCAN.RCAN(n_resgroups=2, n_resblocks=3),
    "hat": lambda: HAT.HAT(embed_dim=60, depths=[4], num_heads=[2], window_size=8, upsampler="pixelshuffle"),
    "omnisr": lambda: OmniSR.OmniSR(res_num=1),
    "scunet": lambda: SCUNet.SCUNet(config=[1] * 7),
}


@pytest.mark.parametrize("kind", slow_except(OTHERS, "rcan"))
def test_other_architectures_need_no_declaration(kind, backend):
    torch.manual_seed(0)
    model = load_upscaler(kind, {name: each.contiguous().clone() for name, each in OTHERS[kind]().state_dict().items()})
    assert_same_picture(accelerated(model, backend), model, photos(1, 40, 48))


@pytest.mark.parametrize(("kind", "scale"), [("compact", 1), ("compact", 3), slow("esrgan", 2), slow("span", 2)])
def test_any_scale(kind, scale, backend):
    model = load_upscaler(kind, scale=scale)
    assert assert_same_picture(accelerated(model, backend), model, photos(1, 17, 24)).shape[1] == 17 * scale


def test_edge_tiles_other_sizes_and_other_files_cause_no_build(backend, empty_cache, log):
    restart()
    model, other = (load_upscaler("compact", seed=seed, scale=2) for seed in (0, 1))
    first = assert_same_picture(accelerated(model, backend), model, photos(1, 512, 512))
    built = plans(empty_cache)
    assert_same_picture(accelerated(model, backend), model, photos(1, 530, 600), 512 * 512 / ((512 + 50) * (512 + 120)))
    second = assert_same_picture(accelerated(other, backend), other, photos(1, 512, 512))
    assert (second - first).abs().mean() > 10 * LEVEL
    assert len(built) == 1 and plans(empty_cache) == built and "edges run in PyTorch" in log.text


@pytest.mark.parametrize(("tile", "overlap"), [((32, 32), 8), ((24, 16), 0), ((16, 24), 12)])
def test_tiles_are_blended_as_comfyui_blends_them(tile, overlap, backend):
    def in_tiles(model):
        upscale(model, photos(1, *tile[::-1]))  # which loads it
        # Each tile gets a brightness of its own, so that the weights show.
        return comfy.utils.tiled_scale(image, lambda each: model(each) * each[..., :1, :1], *tile, overlap, model.scale)

    model = load_upscaler("compact", scale=3)
    image, fast = photos(2, 45, 57).movedim(-1, 1).to(model.patcher.load_device), accelerated(model, backend)
    assert (in_tiles(fast) - in_tiles(model)).abs().max() < LEVEL and fast.engines.report.share > 0.25


def test_a_node_may_call_it_tile_by_tile_or_through_the_class_as_ultimate_sd_upscale_does(backend):
    from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel

    model, image = load_upscaler("compact"), photos(1, 24, 40)
    fast, expected = accelerated(model, backend), upscale(model, image)
    with torch.inference_mode():
        (through_the_class,) = ImageUpscaleWithModel.execute(fast, image)
    assert fast.engines.report.share == 1
    called = fast(image.movedim(-1, 1).to(fast.device)).movedim(1, -1).cpu()
    assert fast.engines.report.share == 1
    assert all((each - expected).abs().max() < 2 * LEVEL for each in (through_the_class, called))


def test_a_node_may_cast_it_or_give_it_an_empty_batch_and_it_stays_as_checked(backend):
    model, image = load_upscaler("compact"), photos(1, 24, 40)
    fast, device = accelerated(model, backend), model.patcher.load_device
    dtype, tile = fast.dtype, image.movedim(-1, 1).to(device, torch.bfloat16)
    with torch.inference_mode():
        cast = fast.to(device, dtype=torch.bfloat16)(tile)
        fast.to("cpu")
    assert cast.dtype == torch.bfloat16 and (cast.movedim(1, -1).cpu() - upscale(model, image)).abs().max() < 4 * LEVEL
    assert not len(upscale(fast, image[:0]))
    assert_same_picture(fast, model, image)
    assert fast.dtype == dtype


def test_one_wrong_pixel_fails_the_check(backend, monkeypatch):
    model, image, own = load_upscaler("compact"), photos(1, 24, 40), Upscaler._converted_tile

    def with_a_spot(*given):
        made = own(*given)
        made[..., 9, 9] += 0.1
        return made

    monkeypatch.setattr(Upscaler, "_converted_tile", with_a_spot)
    fast = accelerated(model, backend, on_unsupported="pytorch")
    assert (upscale(fast, image) - upscale(model, image)).abs().max() < LEVEL
    assert not fast.engines.report.share and "by up to 2" in fast.engines.report.reasons()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, comfy.model_management.InterruptProcessingException])
def test_a_shortage_or_cancel_leaves_it_as_it_was(backend, monkeypatch, error):
    model, image, own = load_upscaler("compact"), photos(1, 24, 40), Upscaler._converted_tile
    fast = accelerated(model, backend)
    dtype = fast.dtype

    def once(*given):
        monkeypatch.setattr(Upscaler, "_converted_tile", own)
        raise error

    monkeypatch.setattr(Upscaler, "_converted_tile", once)
    if error is not torch.OutOfMemoryError:  # which ComfyUI's node answers with smaller tiles
        with pytest.raises(error):
            upscale(fast, image)
    assert_same_picture(fast, model, image)
    assert fast.dtype == dtype


def in_16_bits_if_it_may(model, backend):
    """As on a GPU. ONNX Runtime has no fp16 on a CPU, so PyTorch then computes that attempt."""
    engines = accelerated(model, backend, on_unsupported="pytorch").engines
    return Upscaler(model, engines, [torch.float16, torch.float32])


def with_large_activations(factor, offset):
    """Nearly the same function in fp32."""
    weights = random_upscaler("compact")
    weights["body.0.weight"] *= factor
    weights["body.0.bias"] = weights["body.0.bias"] * factor + offset
    weights["body.2.weight"] /= factor
    if offset:
        weights["body.2.weight"][:, :, [0, 2]] = weights["body.2.weight"][..., [0, 2]] = 0  # no padding to read
        weights["body.2.bias"] -= offset * weights["body.2.weight"].sum((1, 2, 3))
    return load_upscaler("compact", weights)


@pytest.mark.parametrize(
    ("factor", "offset", "said", "backend"),
    [
        (1, 0, "", "onnxruntime"),
        (1e6, 0, "NaN or infinite", "onnxruntime"),
        pytest.param(1e6, 0, "NaN or infinite", "tensorrt_rtx", marks=pytest.mark.gpu),
        (1, 300, "was over 1/255 from ComfyUI's", "onnxruntime"),  # a GPU's fp32 convolutions round as fp16 does
    ],
)
def test_it_computes_in_16_bits_only_where_the_picture_stays(factor, offset, said, backend, comfyui, log):
    model, image = with_large_activations(factor, offset), photos(1, 24, 24)
    fast = in_16_bits_if_it_may(model, backend)
    for _ in range(2):
        assert (upscale(fast, image) - upscale(model, image)).abs().max() < LEVEL
    assert fast.dtype == (torch.float32 if said else torch.float16)
    assert ("It computes in fp32" in log.text) == bool(said) and said in log.text


def test_a_flat_first_picture_does_not_vouch_for_later_ones_and_a_bad_one_does_not_widen_it(backend):
    weights = random_upscaler("compact")
    weights["body.0.weight"] *= 1e4
    weights["body.0.bias"] *= 0
    weights["body.2.weight"] /= 100
    model, image = load_upscaler("compact", weights), photos(1, 24, 24)
    fast = in_16_bits_if_it_may(model, backend)
    upscale(fast, 0 * image)
    assert upscale(fast, image / 0 * 0).isnan().all()
    with pytest.raises(RuntimeError, match="channels"):
        upscale(fast, 0 * image[..., :2])
    assert fast.dtype == torch.float16
    actual = upscale(fast, image)
    assert fast.dtype == torch.float32 and (actual - upscale(model, image)).abs().mean() < LEVEL


def test_a_hook_on_the_network_is_kept(backend):
    model, image = load_upscaler("esrgan"), photos(1, 16, 24)
    before = upscale(model, image)
    model.model.model[1].sub[0].RDB2.register_forward_hook(lambda module, inputs, output: -output)
    fast = accelerated(model, backend, on_unsupported="pytorch")
    actual = upscale(fast, image)
    assert (actual - upscale(model, image)).abs().max() < 2 * LEVEL < (actual - before).abs().mean()
    assert fast.engines.report.share > 0 and "patches it" in fast.engines.report.reasons()
