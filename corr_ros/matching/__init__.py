"""Descriptor matching and sub-pixel refinement."""
