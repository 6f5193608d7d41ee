"""A node for a test's server, which makes a sampler fail with an error that has no message."""


def _crash(arguments):
    raise AssertionError


class Crashing:
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        patched = model.clone()
        patched.set_model_sampler_post_cfg_function(_crash)
        return (patched,)


NODE_CLASS_MAPPINGS = {"Crashing": Crashing}
