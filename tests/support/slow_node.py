"""A node for a test's server. After it, the next progress bar stands still until Cancel is pressed."""

import time

import comfy.model_management
import comfy.utils


class SlowToBuild:
    RETURN_TYPES, FUNCTION = ("VAE",), "hold"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",)}}

    def hold(self, vae):
        usual = comfy.utils.PROGRESS_BAR_HOOK

        def wait(*args, **kwargs):
            comfy.utils.set_progress_bar_global_hook(usual)
            while True:
                comfy.model_management.throw_exception_if_processing_interrupted()
                time.sleep(0.05)

        comfy.utils.set_progress_bar_global_hook(wait)
        return (vae,)


NODE_CLASS_MAPPINGS = {"SlowToBuild": SlowToBuild}
