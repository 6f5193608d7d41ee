"""The graphs that the demo, the benchmarks and the tests queue."""

from typing import Any

from .server import Prompt


def node(class_type: str, **inputs: Any) -> dict[str, Any]:
    """A tuple among the inputs is a link: a node's id, and which of its outputs."""
    return {"class_type": class_type, "inputs": inputs}


def unet_loader(name: str) -> dict[str, Any]:
    return node("UNETLoader", unet_name=name, weight_dtype="default")


def export(checkpoint: str, width: int, height: int, **settings: Any) -> Prompt:
    settings = {"filename_prefix": "anvil", "batch_size": 2, **settings}
    return {
        "loader": unet_loader(checkpoint),
        "export": node("AnvilExport", model=("loader", 0), width=width, height=height, **settings),
    }


def sampling(
    model: str, width: int, height: int, seed: int = 0, steps: int = 4, tokens: tuple[int, int] = (77, 77)
) -> Prompt:
    """KSampler on the first output of the node `model`, with random prompts. The node 'save' stores the latent."""
    return {
        "positive": node("RandomConditioning", model=(model, 0), seed=1, tokens=tokens[0]),
        "negative": node("RandomConditioning", model=(model, 0), seed=2, tokens=tokens[1]),
        "latent": node("EmptyLatentImage", width=width, height=height, batch_size=1),
        "sampler": node(
            "KSampler",
            model=(model, 0),
            positive=("positive", 0),
            negative=("negative", 0),
            latent_image=("latent", 0),
            seed=seed,
            steps=steps,
            cfg=2.0,
            sampler_name="euler",
            scheduler="simple",
            denoise=1.0,
        ),
        "save": node("SaveLatent", samples=("sampler", 0), filename_prefix="latents/anvil"),
    }


def with_frames(graph: Prompt, frames: int) -> Prompt:
    """A graph from `sampling` for a clip, if that is more than one frame."""
    clip = node("EmptyHunyuanLatentVideo", length=frames, **graph["latent"]["inputs"])
    return {**graph, "latent": clip} if frames > 1 else graph
