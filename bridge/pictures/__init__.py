"""Upscalers and frame interpolators on engines."""
