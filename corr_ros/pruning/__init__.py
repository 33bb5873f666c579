"""Filters that keep the correct matches."""
