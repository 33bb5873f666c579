"""Torch networks and their weights."""
