"""From a VAE to checked engines."""
