"""A node for a test's server. It takes the model's VRAM away before one of a sampler's calls."""

import itertools


def evict(patcher):
    for space in patcher.model.dynamic_vbars.values():
        space.set_watermark(0)


def evict_and_allow_back(patcher):
    # The same memory may come back, so a weight that is not sent again must be wrong.
    for layer in patcher.model.diffusion_model.modules():
        if hasattr(layer, "_v_weight"):
            layer._v_weight.zero_()
    evict(patcher)
    for space in patcher.model.dynamic_vbars.values():
        space.prioritize()


def offload_half(patcher):
    patcher.partially_unload(patcher.offload_device, patcher.model_size() // 2)


EVENTS = {event.__name__: event for event in (evict, evict_and_allow_back, offload_half)}


class Evict:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "event": (list(EVENTS),), "after_calls": ("INT", {})}}

    def execute(self, model, event, after_calls):
        calls, base_model = itertools.count(), model.model

        def wrapper(apply_model, args):
            if next(calls) == after_calls:
                EVENTS[event](base_model.current_patcher)
            return apply_model(args["input"], args["timestep"], **args["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(wrapper)
        return (model,)


NODE_CLASS_MAPPINGS = {"Evict": Evict}
