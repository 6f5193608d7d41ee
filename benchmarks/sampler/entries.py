"""The models, the variants and the parts that a benchmark can be made of. Needs only the standard library."""

from dataclasses import dataclass

PYTORCH, COMPILE, COMPILE_GRAPH, LOAD, ACCELERATE = "pytorch", "compile", "compile_graph", "load", "accelerate"
LOAD_RANGE = "load_range"
VARIANTS = {
    PYTORCH: "ComfyUI as it comes",
    COMPILE: "TorchCompileModel",
    COMPILE_GRAPH: "torch.compile in a CUDA graph",
    LOAD: "AnvilLoad",
    ACCELERATE: "AnvilAccelerate",
    LOAD_RANGE: "AnvilLoad, a range of sizes",
}
EXPORTED, ENGINES = (LOAD, LOAD_RANGE), (LOAD, ACCELERATE, LOAD_RANGE)

COLD, WARM, STEADY, HOST, KERNELS = "cold", "warm", "steady", "host", "kernels"
PARTS = (COLD, WARM, STEADY, HOST)
ALL_PARTS = (*PARTS, KERNELS)  # last, as the profiler may slow its process from then on
KERNEL_KINDS = ("matmuls", "attention", "convolutions", "rest")


def parts_of(variant: str) -> tuple[str, ...]:
    return tuple(part for part in ALL_PARTS if part != HOST or variant in ENGINES)


@dataclass(frozen=True)
class Subject:
    """A model, and the picture or clip that it is asked for."""

    title: str
    width: int = 1024
    height: int = 1024
    frames: int = 1
    tokens: int = 77
    cfg: float = 2.0
    checkpoint: str = ""  # the file's fingerprint; empty for random weights
    narrow: bool = False

    @property
    def rows(self) -> int:
        return 1 if self.cfg == 1 else 2


# The keys are those of stand_ins.models.MODELS.
SUBJECTS = {
    "sd15": Subject("SD1.5", 512, 512),
    "sdxl": Subject("SDXL"),
    "sd35_medium": Subject("SD3.5 Medium", tokens=154),
    "anima": Subject("Anima"),
    "flux_shallow": Subject("Flux, 5+10 blocks", tokens=256, cfg=1.0),
    "flux": Subject("Flux", tokens=256, cfg=1.0),
    "wan": Subject("Wan 1.3B", 832, 480, frames=33, tokens=512),
}
USUAL_SUBJECTS = tuple(name for name in SUBJECTS if name != "flux")


@dataclass(frozen=True)
class Settings:
    steps: int = 20
    runs: int = 3  # timed samplers
    calls: int = 20  # timed denoiser calls
    backend: str = "auto"
    precision: str = "auto"

    @property
    def for_nodes(self) -> dict[str, str]:
        return {"backend": self.backend, "precision": self.precision}
