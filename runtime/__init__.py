"""Engines, profiles, the batch splitter and the bundle file. Knows torch, not ComfyUI."""
