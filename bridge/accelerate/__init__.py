"""AnvilAccelerate: engines for the blocks of a network, under ComfyUI's own loop."""
