"""Makes engines look like ComfyUI's MODEL: patcher, memory accounting, fallback, folders, progress."""
