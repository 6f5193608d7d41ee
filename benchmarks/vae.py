"""Times SeedVR2's VAE on engines against ComfyUI's own, with the same tiles and untiled."""

import argparse
import contextlib
import functools
import json
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..cli.comfyui import find_comfyui, import_comfyui
from ..cli.machine import describe_machine
from .vram import VramMeter
from .workbench import polling, timed

ENGINE, SAME_TILES, UNTILED = "engine", "ComfyUI, same tiles", "ComfyUI, untiled"
Clip = tuple[int, int, int]  # frames, width, height


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py bench-vae", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--vae", type=Path, help="SeedVR2's VAE file (default: random weights)")
    source.add_argument("--narrow", action="store_true", help="a small VAE with random weights")
    clips = [(21, 512, 512), (81, 1280, 720)]
    parser.add_argument("--clips", nargs="+", type=_clip, default=clips, help="default: 21x512x512 81x1280x720")
    parser.add_argument("--target", choices=("both", "encoder", "decoder"), default="both")
    parser.add_argument("--tile", choices=("256", "512"), default="512")
    parser.add_argument("--runs", type=int, default=3, help="timed runs, after two that are not (default: 3)")
    parser.add_argument("--profile", action="store_true", help="also list where the engine's time goes")
    parser.add_argument("--folder", type=Path, help="keep the engines here, for the next run")
    parser.add_argument("--json", type=Path, help="write the figures here, after each one")
    options = parser.parse_args(arguments)
    if options.vae and not options.vae.is_file():
        parser.error(f"there is no file {options.vae}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        base = (options.folder or Path(temporary)).absolute()
        base.mkdir(parents=True, exist_ok=True)
        import_comfyui(base, cpu=not torch.cuda.is_available())
        compare(options)
    return 0


@torch.inference_mode()
def compare(options: argparse.Namespace) -> None:
    import comfy.sd
    import comfy.utils

    from ..bridge.vae.jobs import accelerate_vae
    from ..export.validate import relative_error
    from .vae_weights import narrow_seedvr2, random_vae

    with narrow_seedvr2() if options.narrow else contextlib.nullcontext():
        weights = comfy.utils.load_torch_file(str(options.vae)) if options.vae else random_vae("seedvr2")
        vae = comfy.sd.VAE(sd=weights)
        fast = accelerate_vae(vae, options.target, options.tile)
        machine = describe_machine(find_comfyui(), cpu=vae.device.type == "cpu")
        report = {"machine": machine, "dtype": str(vae.vae_dtype), "tile": int(options.tile), "cases": []}
        print(json.dumps(report), flush=True)
        for direction, route in fast.anvil_routes.items():
            # An engine is tuned for the tiles of its first clip, and the largest clip has the most kinds.
            for clip in sorted(options.clips, key=lambda clip: -clip[1] * clip[2]):
                variants = _variants(vae, fast, direction, clip, int(options.tile))
                figures, outputs = {}, {}
                for name, work in variants.items():
                    figures[name], outputs[name] = _measure(work, options.runs)
                if route.pytorch_calls:
                    raise SystemExit("The engine did not do the work. The log above says why.")
                case = {
                    "direction": direction,
                    "clip": "x".join(map(str, clip)),
                    "speed_up": figures[SAME_TILES]["seconds"] / figures[ENGINE]["seconds"],
                    "error": relative_error(outputs[ENGINE], outputs[SAME_TILES]),
                    "figures": figures,
                }
                _print(case)
                report["cases"].append(case)  # type: ignore[attr-defined]
                if options.json:
                    options.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
                if options.profile:
                    _profile(variants[ENGINE])


def _variants(vae: Any, fast: Any, direction: str, clip: Clip, tile: int) -> dict[str, Callable[[], torch.Tensor]]:
    (frames, width, height), generator = clip, torch.Generator().manual_seed(0)
    if direction == "encoder":
        method, samples = "encode", torch.rand(frames, height, width, 3, generator=generator)
    else:
        shape = (1, vae.latent_channels, (frames - 1) // 4 + 1, height // 8, width // 8)
        method, samples, tile = "decode", torch.randn(shape, generator=generator), tile // 8
    tiles = {"tile_x": tile, "tile_y": tile, "overlap": tile // 4}
    return {
        SAME_TILES: functools.partial(getattr(vae, f"{method}_tiled"), samples, **tiles),
        UNTILED: functools.partial(getattr(vae, method), samples),
        ENGINE: functools.partial(getattr(fast, f"{method}_tiled"), samples, **tiles),
    }


def _measure(work: Callable[[], torch.Tensor], runs: int) -> tuple[dict[str, Any], torch.Tensor]:
    """Peak VRAM is the driver's figure, from a state with nothing loaded, so it includes the weights."""
    import comfy.model_management as memory

    output = work().cpu()  # builds and compiles
    memory.unload_all_models()
    memory.soft_empty_cache()
    with polling(VramMeter().read) as readings:
        work()
    seconds = statistics.median(timed(work) for _ in range(runs))
    memory.unload_all_models()
    return {"seconds": seconds, "peak_vram": max(readings) - readings[0] if torch.cuda.is_available() else None}, output


def _print(case: dict[str, Any]) -> None:
    print(f"{case['direction']}, {case['clip']}: {case['speed_up']:.2f} times as fast; error {case['error']:.2g}")
    for name, figures in case["figures"].items():
        vram = "" if figures["peak_vram"] is None else f", peak VRAM {figures['peak_vram'] / 1e9:.2f} GB"
        print(f"  {name}: {figures['seconds']:.3f} s{vram}", flush=True)


def _profile(work: Callable[[], torch.Tensor]) -> None:
    work()
    with torch.profiler.profile() as profile:
        work()
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    print(profile.key_averages().table(sort_by=order, row_limit=20), flush=True)


def _clip(text: str) -> Clip:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    if not found or int(found[2]) % 8 or int(found[3]) % 8:
        raise argparse.ArgumentTypeError(f"'{text}' is not FRAMESxWIDTHxHEIGHT with sides that are multiples of 8")
    return int(found[1]), int(found[2]), int(found[3])
