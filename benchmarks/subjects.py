"""The subjects, variants and parts that a benchmark is made of. Needs only the standard library."""

from dataclasses import dataclass, field, replace

PYTORCH, ATTENTION, ACCELERATE, LOAD, LOAD_RANGE = "pytorch", "attention", "accelerate", "load", "load_range"
COMPILE_BLOCKS, COMPILE, COMPILE_GRAPH = "compile_blocks", "compile", "compile_graph"
VARIANTS = {
    PYTORCH: "ComfyUI as it comes",
    ATTENTION: "ComfyUI, fastest attention",
    COMPILE: "TorchCompileModel",
    COMPILE_GRAPH: "torch.compile in a CUDA graph",
    # After those, which would otherwise take every size that it has seen as a reason for dynamic shapes.
    COMPILE_BLOCKS: "torch.compile, each block",
    ACCELERATE: "Anvil Accelerate",
    LOAD: "Anvil Load",
    LOAD_RANGE: "Anvil Load, a range of sizes",
}
COMPILED, EXPORTED = (COMPILE_BLOCKS, COMPILE, COMPILE_GRAPH), (LOAD, LOAD_RANGE)
NO_TRITON = "torch.compile was left out, as it needs Triton. On Windows, that is the package triton-windows."

COLD, WARM, STEADY, KERNELS, LORA, STARTUP = "cold", "warm", "steady", "kernels", "lora", "startup"
PARTS = {
    COLD: "the first picture with empty caches",
    WARM: "the first picture after a restart",
    STEADY: "time, peak VRAM and error",
    KERNELS: "GPU time",
    LORA: "a change of LoRA",
    STARTUP: "what the pack adds to ComfyUI's start",
}
KERNEL_KINDS = ("matmuls", "attention", "convolutions", "rest")

UNQUANTIZED, FP8, INT8 = "16", "fp8", "int8"
FORMATS = {UNQUANTIZED: "16-bit", FP8: "fp8", INT8: "int8"}
UNET, SAMPLER, WORKFLOWS = "unet", "sampler", ("picture_workflow", "clip_workflow")
_NARROW_PIXELS, _NARROW_FRAMES = 128, 9
_Size = tuple[int, int, int]  # width, height, frames
_PICTURE = (1024, 1024, 1)
_OURS = (PYTORCH, ACCELERATE)


@dataclass(frozen=True)
class Subject:
    """A model, and the picture or clip that it is asked for."""

    title: str
    kind: str  # of random weights; for a checkpoint, UNET or empty
    width: int = 1024
    height: int = 1024
    frames: int = 1
    tokens: int = 77
    cfg: float = 2.0
    batch: int = 1
    task: str = SAMPLER  # a key of worker.tasks.TASKS
    depth: dict[str, int] = field(default_factory=dict)  # fewer blocks than the real model has
    formats: tuple[str, ...] = ("",)
    variants: tuple[str, ...] = tuple(VARIANTS)
    controlnet: bool = False
    lora: float | None = None  # its strength
    vram: float | None = None  # in GB
    checkpoint: str = ""  # the file's fingerprint; empty for random weights
    narrow: bool = False

    @property
    def is_unet(self) -> bool:
        return self.kind in ("sd15", "sdxl", UNET)

    def narrowed(self) -> "Subject":
        frames = min(self.frames, _NARROW_FRAMES)
        return replace(self, width=_NARROW_PIXELS, height=_NARROW_PIXELS, frames=frames, depth={}, narrow=True)

    def parts_of(self, variant: str) -> set[str]:
        """A first picture follows one of ComfyUI's own, so it is what the variant adds."""
        parts = {STEADY} | (set() if self.task in WORKFLOWS else {KERNELS})
        parts |= set() if variant in (PYTORCH, ATTENTION) else {COLD, WARM}
        return parts | ({LORA} if self.task == SAMPLER and variant not in COMPILED else set())


def _transformer(title: str, kind: str, tokens: int, size: _Size = _PICTURE, cfg: float = 1.0, **depth: int) -> Subject:
    return Subject(title, kind, *size, tokens, cfg, depth=depth, formats=tuple(FORMATS))


_FLUX = _transformer("Flux", "flux", tokens=256, depth=3, depth_single_blocks=6)
_FLUX_12GB = replace(_FLUX, depth={}, formats=(INT8,), variants=(ATTENTION, *_OURS), vram=12.0)
_USUAL = {
    "sd15": Subject("SD1.5", "sd15", 512, 512),
    "sdxl": Subject("SDXL", "sdxl"),
    "z_image": _transformer("Z-Image", "z_image", tokens=96, n_layers=6),
    "flux": _FLUX,
    "qwen_image": _transformer("Qwen-Image", "qwen_image", tokens=96, num_layers=6),
    "wan": _transformer("Wan 1.3B", "wan", tokens=512, size=(832, 480, 33), cfg=2.0, num_layers=4),
    "h3": _transformer("MiniMax H3", "h3", tokens=256, size=(768, 512, 49), num_layers=3),
}
USUAL_SUBJECTS = tuple(_USUAL)
SUBJECTS = {
    **_USUAL,
    "ltx2": _transformer("LTX-2, 4 blocks", "ltx2_shallow", tokens=256, size=(768, 512, 49)),
    "sd35_medium": _transformer("SD3.5 Medium", "sd35_medium", tokens=154, cfg=2.0),
    "anima": _transformer("Anima", "anima", tokens=77, cfg=2.0),
    "flux_shallow": replace(_FLUX, depth={"depth": 5, "depth_single_blocks": 10}),
    "flux_12gb": _FLUX_12GB,
    "flux_12gb_lora": replace(_FLUX_12GB, lora=1.0),
    "sdxl_controlnet": Subject("SDXL with a ControlNet", "sdxl", variants=(ATTENTION, *_OURS), controlnet=True),
    "esrgan": Subject("ESRGAN 4x", "esrgan", task="upscale", variants=(COMPILE_BLOCKS, *_OURS)),
    "rife": Subject("RIFE's node", "rife", 1920, 1080, 17, task="interpolate", variants=_OURS),
    "rife_network": Subject("RIFE's network", "rife", 1920, 1080, 17, task="interpolator_network", variants=_OURS),
    "wan_decode": Subject("Wan's VAE, decode", "wan", 832, 480, 81, task="decode", variants=_OURS),
    "ltx2_decode": Subject("LTX-2's VAE, decode", "ltx2", 768, 512, 49, task="decode", variants=_OURS),
    "h3_decode": Subject("H3's VAE, decode", "h3", 768, 512, 39, task="decode", variants=_OURS),
    "flux2_decode": Subject("Flux.2's VAE, decode", "flux2", task="decode", variants=_OURS),
    "seedvr2_decode": Subject("SeedVR2's VAE, decode", "seedvr2", 512, 512, 21, task="decode", variants=_OURS),
    "seedvr2_encode": Subject("SeedVR2's VAE, encode", "seedvr2", 512, 512, 21, task="encode", variants=_OURS),
    "sdxl_workflow": Subject(
        "Workflow: SDXL, ControlNet, hires pass, 4x upscale", "sdxl", task=WORKFLOWS[0], variants=_OURS, controlnet=True
    ),
    "wan_workflow": replace(
        Subject("Workflow: Wan 1.3B at 4 steps, decode, RIFE", "wan", 832, 480, 81, tokens=512, cfg=1.0),
        task=WORKFLOWS[1],
        formats=(INT8,),
        variants=_OURS,
    ),
}


@dataclass(frozen=True)
class Settings:
    steps: int = 20
    runs: int = 3  # that are timed
    calls: int = 3  # that are profiled
    backend: str = "auto"
    precision: str = "auto"
    on_unsupported: str = "pytorch"
    shapes: str = "any"


@dataclass(frozen=True)
class Job:
    """What one worker process measures."""

    name: str  # in the results
    subject: Subject
    parts: dict[str, list[str]]  # by variant, in the order of VARIANTS
    settings: Settings
    folder: str
    comfyui: str
    checkpoint: str
    cpu: bool
    is_shared: bool  # other workers get ready meanwhile
