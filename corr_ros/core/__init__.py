"""Data types, stage protocols and settings."""
