"""The prompts that a variant is measured with."""

from .. import prompts
from ..prompts import node
from ..server import Prompt
from .entries import ACCELERATE, COMPILE, COMPILE_GRAPH, EXPORTED, LOAD_RANGE, PYTORCH, Settings, Subject


def export(variant: str, checkpoint: str, subject: Subject, chosen: Settings) -> Prompt:
    settings = {"batch_size": subject.rows, "frames": subject.frames, "max_prompt_tokens": max(subject.tokens, 1024)}
    if variant == LOAD_RANGE:
        settings.update(min_batch_size=1, max_batch_size=2 * subject.rows)
        for side, pixels in (("width", subject.width), ("height", subject.height)):
            settings.update({f"min_{side}": pixels // 2, f"max_{side}": pixels * 3 // 2})
    return prompts.export(checkpoint, subject.width, subject.height, **chosen.for_nodes, **settings)


def model(variant: str, checkpoint: str, engine_name: str, chosen: Settings) -> Prompt:
    """Its node 'model' is the variant."""
    if variant in EXPORTED:
        return {"model": node("AnvilLoad", engine_name=engine_name)}
    if variant == PYTORCH:
        return {"model": prompts.unet_loader(checkpoint)}
    source = ("loader", 0)
    wrapper = {
        COMPILE: node("TorchCompileModel", model=source, backend="inductor"),
        COMPILE_GRAPH: node("CompileInCudaGraph", model=source),
        ACCELERATE: node("AnvilAccelerate", model=source, on_unsupported="error", **chosen.for_nodes),
    }[variant]
    return {"loader": prompts.unet_loader(checkpoint), "model": wrapper}


def sampling(subject: Subject, seed: int, steps: int) -> Prompt:
    graph = prompts.sampling("model", subject.width, subject.height, seed, steps, (subject.tokens, subject.tokens))
    graph["sampler"]["inputs"]["cfg"] = subject.cfg
    return prompts.with_frames(graph, subject.frames)


def probing(probe: str, subject: Subject, calls: int) -> Prompt:
    """One of the probes in the sampler's place. The node 'save' stores what the denoiser returned."""
    graph = sampling(subject, seed=0, steps=1)
    inputs = {name: graph["sampler"]["inputs"][name] for name in ("model", "positive", "negative", "latent_image")}
    return {**graph, "sampler": node(probe, cfg=subject.cfg, calls=calls, **inputs)}
