"""Smoothing of a monocular run's metric scale, which drifts as a random walk."""

import numpy as np

from corr_ros.geometry.arrays import Array, Floats

_SMOOTHING_TIME_S = 5.0  # about the scale's variance, divided by the rate at which drift adds to it


def smooth_scales(scales: Floats, stamps_ns: Array) -> Floats:
    """Return the (N,) filtered `scales` after the backward pass of the smoother."""
    smoothed, gains = scales.copy(), np.minimum(np.diff(stamps_ns) / 1e9 / _SMOOTHING_TIME_S, 1)
    for i in range(len(gains) - 1, -1, -1):
        smoothed[i] = smoothed[i + 1] + gains[i] * (scales[i] - smoothed[i + 1])
    return smoothed
