"""What has been done to a VAE that its engines do not contain."""

from collections.abc import Iterator
from typing import Any

import comfy.sd

from ..guards import ModuleWatch, rewritten_methods
from ..unsupported import in_patcher


def in_vae(vae: Any) -> Iterator[str]:
    yield from in_patcher(vae.patcher)
    if vae.patcher.patches:
        yield f"patches on {len(vae.patcher.patches)} of the VAE's weights"
    yield from rewritten_methods(comfy.sd.VAE)
    yield from replaced_methods(vae)
    modules = dict(vae.first_stage_model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if type(module).__module__.split(".")[0] not in ("torch", "comfy"):
            yield f"the class {type(module).__module__}.{type(module).__qualname__} of '{name}'"
    # Packs for seamless textures make the padding circular.
    blueprint = {name: (type(module), {"padding_mode": "zeros"}) for name, module in modules.items()}
    yield from ModuleWatch(blueprint).changes(vae.first_stage_model)


def replaced_methods(vae: Any) -> list[str]:
    return [f"the VAE's replaced method '{name}'" for name in vars(vae) if callable(getattr(comfy.sd.VAE, name, None))]
