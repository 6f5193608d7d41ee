"""`trt-anvil bench`: the pack against PyTorch and torch.compile, each in a real ComfyUI server of its own."""
