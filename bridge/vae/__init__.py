"""Makes engines look like ComfyUI's VAE."""
