"""Radially symmetric projections that have a closed-form inverse.

Each function takes the squared radius of normalised coordinates and the model's parameters, and
returns the factor by which those coordinates are scaled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from corr_ros.geometry.arrays import Array


class RadialModel(NamedTuple):
    parameter_count: int
    compute_projection_gain: Callable[..., Array]  # from (x/z, y/z) to the image plane
    compute_unprojection_gain: Callable[..., Array]


def _project_eucm(r2: Array, alpha: float, beta: float) -> Array:
    """Khomutenko, Garcia and Martinet, "An Enhanced Unified Camera Model" (2016)."""
    return np.asarray(1 / (alpha * np.sqrt(beta * r2 + 1) + 1 - alpha))


def _unproject_eucm(r2: Array, alpha: float, beta: float) -> Array:
    root = np.sqrt(1 - (2 * alpha - 1) * beta * r2)
    return np.asarray((alpha * root + 1 - alpha) / (1 - beta * alpha**2 * r2))


def _project_double_sphere(r2: Array, xi: float, alpha: float = 0.0) -> Array:
    """Usenko, Demmel and Cremers (2018). With `alpha` zero it is Mei's unified model."""
    z = xi * np.sqrt(r2 + 1) + 1
    return np.asarray(1 / (alpha * np.sqrt(r2 + z * z) + (1 - alpha) * z))


def _unproject_double_sphere(r2: Array, xi: float, alpha: float = 0.0) -> Array:
    z = 1 / _unproject_eucm(r2, alpha, 1.0)
    scale = (z * xi + np.sqrt(z * z + (1 - xi * xi) * r2)) / (z * z + r2)
    return np.asarray(scale / (scale * z - xi))


def _project_fov(r2: Array, fov_rad: float) -> Array:
    """Devernay and Faugeras, "Straight Lines Have to Be Straight" (2001)."""
    radius, fov_rad = np.sqrt(np.maximum(r2, 1e-24)), fov_rad or 1e-9
    return np.asarray(np.arctan(2 * radius * np.tan(fov_rad / 2)) / (fov_rad * radius))


def _unproject_fov(r2: Array, fov_rad: float) -> Array:
    radius, fov_rad = np.sqrt(np.maximum(r2, 1e-24)), fov_rad or 1e-9
    return np.asarray(np.tan(radius * fov_rad) / (2 * radius * np.tan(fov_rad / 2)))


def _project_division(r2: Array, k1: float) -> Array:
    """Fitzgibbon's one-parameter division model (2001)."""
    return np.asarray(2 / (1 + np.sqrt(1 - 4 * k1 * r2)))


def _unproject_division(r2: Array, k1: float) -> Array:
    return np.asarray(1 / (1 + k1 * r2))


RADIAL_MODELS = {
    "unified": RadialModel(1, _project_double_sphere, _unproject_double_sphere),
    "double_sphere": RadialModel(2, _project_double_sphere, _unproject_double_sphere),
    "eucm": RadialModel(2, _project_eucm, _unproject_eucm),
    "fov": RadialModel(1, _project_fov, _unproject_fov),
    "division": RadialModel(1, _project_division, _unproject_division),
}
