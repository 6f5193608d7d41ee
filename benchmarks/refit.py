"""Times the first LoRA on a loaded engine, and switches between two, against ComfyUI's own patching."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .comfyui import import_comfyui

_SWITCHES = 6


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py bench-refit", description=__doc__)
    parser.add_argument("--model", default="sdxl", help="sd15, sdxl (default) or flux, with random weights")
    parser.add_argument("--narrow", action="store_true", help="a small model, to try the benchmark out")
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--folder", type=Path, help="keep the checkpoint and engine here, for the next run")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        import_comfyui(options.folder or Path(temporary), cpu=not torch.cuda.is_available())
        with torch.inference_mode():
            measure(options.model, not options.narrow, options.rank)
    return 0


def measure(kind: str, full_size: bool, rank: int) -> None:
    import comfy.model_management as memory
    import comfy.sd
    import folder_paths

    from ..arch.base import Draw
    from ..bridge import folders
    from ..bridge.exporting import ExportSettings, export_model
    from ..bridge.loading import load_model
    from ..export.verify import relative_error
    from . import random_weights
    from .stand_ins.models import MODELS

    path = Path(folder_paths.models_dir) / "diffusion_models" / f"{kind}{'' if full_size else '-narrow'}.safetensors"
    if not path.exists():
        random_weights.save(random_weights.random_checkpoint(kind, full_size=full_size), path)
    model, pixels = comfy.sd.load_diffusion_model(str(path)), MODELS[kind].pixels if full_size else 128
    engine = load_model(folders.engine_path(export_model(model, ExportSettings("anvil", pixels, pixels, 2))[1]))
    manifest = engine.engine.bundle.manifest
    shapes = random_weights.weight_shapes(kind, full_size)
    names = random_weights.attention_and_feed_forward(shapes)
    loras = [random_weights.random_lora(shapes, names, rank, seed) for seed in (1, 2)]
    print(f"{kind}, rank {rank} on {len(names)} matrices; {manifest.built_with}; PyTorch {torch.__version__}")

    def call(patcher: Any) -> torch.Tensor:
        network = patcher.model.diffusion_model
        draw = Draw(patcher.load_device, patcher.model_dtype())
        inputs = engine.engine.architecture.example(network, manifest.profile.opt, draw)
        return network(inputs.pop("x"), inputs.pop("timestep"), **inputs, transformer_options={})

    outputs = {}
    for label, base in (("Engine", engine), ("PyTorch", model)):
        memory.unload_all_models()
        free = memory.get_free_memory()
        memory.load_models_gpu([base])
        outputs[label, "base"] = call(base)
        if base is engine:
            engine.engine.rest()
            memory.soft_empty_cache()
            taken = free - memory.get_free_memory()
            print(f"Engine: reports {engine.loaded_size() / 1e9:.2f} GB, takes {taken / 1e9:.2f} GB")
        patched = [comfy.sd.load_lora_for_models(base, None, lora, 1.0, 0)[0] for lora in loras]
        loads = [functools.partial(memory.load_models_gpu, [patched[n % 2]]) for n in range(_SWITCHES + 1)]
        times, extra = zip(*map(_timed, loads), strict=True)
        outputs[label, "lora"] = call(patched[_SWITCHES % 2])
        print(
            f"{label}: first LoRA {times[0]:.2f} s, a switch {statistics.median(times[1:]):.2f} s "
            f"(median of {_SWITCHES}, slowest {max(times[1:]):.2f}), extra VRAM {max(extra) / 1e9:.2f} GB"
        )
    effect, error = (
        relative_error(outputs[case], outputs["PyTorch", "lora"]) for case in (("PyTorch", "base"), ("Engine", "lora"))
    )
    print(f"Error against PyTorch with the LoRA: {error:.2g} (ignoring the LoRA would give {effect:.2g})")


def _timed(work: Callable[[], None]) -> tuple[float, int]:
    """Seconds, and the peak of torch's VRAM above where it started."""
    on_gpu = torch.cuda.is_available()
    before = 0
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    started = time.perf_counter()
    work()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - started, torch.cuda.max_memory_allocated() - before if on_gpu else 0
