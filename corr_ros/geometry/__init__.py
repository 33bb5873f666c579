"""Poses, cameras and warps."""
