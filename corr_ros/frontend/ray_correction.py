"""Deviation of an image from its calibration: rolling shutter and small intrinsic errors.

A ray correction has seven parameters. The first three are the rolling-shutter rotation: the
camera's rotation during the readout of one unit of ray y. The others are indexed below. The
parameters map a true ray to the measured ray.
"""

from typing import Any

from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.matching.patch_alignment import Point

FOCAL_SCALE_INDEX = 3  # the relative error of the focal length
RADIAL_INDEX = 4  # the residual error of the first radial coefficient
DEPTH_OFFSET_INDEX = 5  # the bias of measured inverse depths
IS_STEREO_INDEX = 6  # 1 if those come from disparities, which distort with the rays; otherwise 0
RAY_CORRECTION_SIZE = 7

Lanes = Any  # a float, or a SIMD vector of them
RayBasis = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]


@compile_borrowing_kernel
def compute_ray_basis(x: Lanes, y: Lanes, measured_y: Lanes) -> tuple[RayBasis, RayBasis]:
    """Return the derivatives of ray `x` and of ray `y` by the first five correction parameters."""
    r2, opposite_y = x * x + y * y, 0.0 - measured_y
    return (
        (measured_y * x * y, opposite_y * (1 + x * x), measured_y * y, x, x * r2),
        (measured_y * (1 + y * y), opposite_y * x * y, opposite_y * x, y, y * r2),
    )


@compile_borrowing_kernel
def compute_ray_offset(
    ray_correction: Floats, x: Lanes, y: Lanes, measured_y: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the measured ray minus the true ray (`x`, `y`), which is read out at `measured_y`."""
    basis_x, basis_y = compute_ray_basis(x, y, measured_y)
    dx, dy = basis_x[0] * ray_correction[0], basis_y[0] * ray_correction[0]
    for j in range(1, 5):
        dx, dy = dx + basis_x[j] * ray_correction[j], dy + basis_y[j] * ray_correction[j]
    return dx, dy


@compile_borrowing_kernel
def compute_true_ray(
    ray_correction: Floats, measured_x: Lanes, measured_y: Lanes
) -> tuple[Lanes, Lanes]:
    """Invert `predict_measured_ray`, by fixed-point iteration."""
    x, y = measured_x, measured_y
    for _ in range(3):
        dx, dy = compute_ray_offset(ray_correction, x, y, measured_y)
        x, y = measured_x - dx, measured_y - dy
    return x, y


@compile_borrowing_kernel
def predict_measured_ray(ray_correction: Floats, x: float, y: float) -> Point:
    """Return the ray that is measured for the true ray (`x`, `y`) under `ray_correction`."""
    dx, dy = compute_ray_offset(
        ray_correction, x, y, y + compute_ray_offset(ray_correction, x, y, y)[1]
    )
    return x + dx, y + dy


@compile_borrowing_kernel
def compute_depth_gain(ray_correction: Floats, x: Lanes, y: Lanes) -> Lanes:
    """Return the gain at ray (`x`, `y`): measured inverse depth = gain * true value + offset."""
    return 1 + ray_correction[IS_STEREO_INDEX] * (
        ray_correction[FOCAL_SCALE_INDEX] + ray_correction[RADIAL_INDEX] * (3 * x * x + y * y)
    )


@compile_fast_kernel
def correct_rays(landmarks: Array, indices: Array, ray_corrections: Floats) -> None:
    """Set the true rays of `landmarks[indices]` from their hosts' `ray_corrections`."""
    for i in indices:
        landmark = landmarks[i]
        landmark.x, landmark.y = compute_true_ray(
            ray_corrections[landmark.host], landmark.measured_x, landmark.measured_y
        )


@compile_fast_kernel
def correct_inverse_depths(observations: Array, ray_correction: Floats) -> None:
    """Replace the measured inverse depths of `observations` (N,) with corrected ones, in place."""
    for i in range(len(observations)):
        observation = observations[i]
        observation.inverse_depth = (
            observation.inverse_depth - ray_correction[DEPTH_OFFSET_INDEX]
        ) / compute_depth_gain(ray_correction, observation.x, observation.y)
