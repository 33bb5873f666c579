"""Frames to features and matches, on the CPU or on a GPU."""
