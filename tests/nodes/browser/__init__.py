"""What a user sees: ComfyUI's own front end in headless Chromium. Each test leaves a screenshot in its tmp_path."""
