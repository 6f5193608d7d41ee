"""Times the first LoRA on a loaded engine and switches between two, and what being refittable costs per call."""

import argparse
import functools
import statistics
from typing import Any

import torch

from .vram import VramMeter
from .workbench import Workbench, model_options, polling, timed, workbench

_SWITCHES, _CALLS = 6, 20


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py bench-refit", description=__doc__)
    model_options(parser, "sdxl", narrow=False)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument(
        "--lora-off", action=argparse.BooleanOptionalAction, default=True, help="also time an engine with `lora` off"
    )
    options = parser.parse_args(arguments)
    with workbench(options, samples_here=True) as bench, torch.inference_mode():
        measure(bench, options.rank, options.lora_off)
    return 0


def measure(bench: Workbench, rank: int, with_lora_off: bool) -> None:
    import comfy.model_management as memory
    import comfy.sd

    from ..arch.base import Draw
    from ..bridge import folders
    from ..bridge.exporting import ExportSettings, export_model
    from ..bridge.load.loading import load_model
    from ..export.validate import relative_error
    from .random_weights import attention_and_feed_forward, random_lora

    model = comfy.sd.load_diffusion_model(str(bench.checkpoint))

    def exported(lora: bool) -> Any:
        settings = ExportSettings("anvil", bench.pixels, bench.pixels, 2, lora=lora)
        return load_model(folders.engine_path(export_model(model, settings)[1]))

    engine = exported(lora=True)
    fixed = {"Engine with `lora` off": exported(lora=False)} if with_lora_off else {}
    manifest = engine.model.anvil_engine.bundle.manifest
    shapes = {name: torch.Size(weight["shape"]) for name, weight in manifest.weights.items()}
    names = attention_and_feed_forward(shapes)
    loras = [random_lora(shapes, names, rank, seed) for seed in (1, 2)]
    print(f"Rank {rank} on {len(names)} matrices; {manifest.built_with}; PyTorch {torch.__version__}", flush=True)
    draw = Draw(engine.load_device, engine.model_dtype())
    inputs = engine.engine.architecture.example(engine.model.diffusion_model, manifest.profile.opt, draw)
    x, timestep = inputs.pop("x"), inputs.pop("timestep")

    def call(patcher: Any) -> torch.Tensor:
        return patcher.model.diffusion_model(x, timestep, **inputs, transformer_options={})

    outputs = {}
    for label, base in {"PyTorch": model, "Engine": engine, **fixed}.items():
        memory.unload_all_models()
        vram = VramMeter().read
        before = vram()
        memory.load_models_gpu([base])
        taken = vram() - before
        outputs[label, "base"] = call(base)
        per_call = statistics.median(timed(functools.partial(call, base)) for _ in range(_CALLS))
        print(
            f"{label}: a call {per_call * 1e3:.1f} ms; says {base.loaded_size() / 1e9:.2f} GB, took {taken / 1e9:.2f}"
        )
        if label in fixed:
            continue
        patched = [comfy.sd.load_lora_for_models(base, None, lora, 1.0, 0)[0] for lora in loras]
        switches = [functools.partial(memory.load_models_gpu, [each]) for each in patched]
        before = vram()
        times = [timed(switches[n % 2]) for n in range(_SWITCHES + 1)]
        with polling(vram) as readings:  # apart, as reading the VRAM would disturb a timed switch
            for n in (1, 2):
                switches[(_SWITCHES + n) % 2]()
        outputs[label, "lora"] = call(patched[_SWITCHES % 2])
        print(
            f"{label}: first LoRA {times[0]:.2f} s; a switch {statistics.median(times[1:]):.2f} s (median of "
            f"{_SWITCHES}, slowest {max(times[1:]):.2f}); extra VRAM {(max(readings) - before) / 1e9:.2f} GB",
            flush=True,
        )
    effect, error = (
        relative_error(outputs[case], outputs["PyTorch", "lora"]) for case in (("PyTorch", "base"), ("Engine", "lora"))
    )
    print(f"Error against PyTorch with the LoRA: {error:.2g} (ignoring the LoRA would give {effect:.2g})")
