"""Runs a VAE's engines over tiles and frames."""
