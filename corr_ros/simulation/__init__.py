"""Rendered scenes with exact poses, depth and correspondences."""
