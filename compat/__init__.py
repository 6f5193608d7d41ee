"""What the earlier packs' nodes do, and those packs' files as a MODEL. docs/switching.md describes both."""
