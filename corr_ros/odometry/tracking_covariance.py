"""The covariance of a tracked pose relative to the local map."""

import numpy as np

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.odometry.local_map import LocalMap
from corr_ros.odometry.pose_fit import GRADIENT, PoseProblem
from corr_ros.odometry.residuals import CAMERA_STATE_SIZE

_REGIONS_PER_AXIS = 4
# Weights of the fit's covariance and of the scatter between image regions. The remainder is the
# map's error, which is common to consecutive frames.
_FIT_WEIGHT, _SCATTER_WEIGHT = 0.06, 0.07
_STATIONARY_WEIGHT = 0.53  # added to both at rest, where the errors proportional to motion vanish
# The relative error of a rolling-shutter correction, which assumes a constant angular velocity:
# a minimum, and a multiple of the angular residual in radians.
_MIN_ROLLING_SHUTTER_STD, _ROLLING_SHUTTER_STD_PER_NOISE = 0.024, 17.0


def estimate_tracking_covariance(
    local_map: LocalMap,
    problem: PoseProblem,
    information: Floats,
    observations: Array,
    stationary_fraction: float,
    noise_px: float,
    ray_correction: Floats,
) -> Floats:
    """Return the (6, 6) covariance of the fit of `problem`, whose rows are `observations`.

    The scatter between image regions accounts for the correlated errors of neighbouring landmarks.
    """
    camera, fit_covariance = local_map.working_camera, np.linalg.inv(information)[:, :6]
    steps = _sum_region_gradients(problem.table, observations, *camera.size) @ fit_covariance
    added_weight = _STATIONARY_WEIGHT * stationary_fraction
    covariance = (_FIT_WEIGHT + added_weight) * fit_covariance[:6]
    covariance += (_SCATTER_WEIGHT + added_weight) * steps.T @ steps
    relative_std = _ROLLING_SHUTTER_STD_PER_NOISE * noise_px / camera.focal_px
    variance = (_MIN_ROLLING_SHUTTER_STD**2 + relative_std**2) * (
        ray_correction[:3] @ ray_correction[:3]
    )
    covariance.flat[::7] += 3 * [variance / local_map.typical_inverse_depth**2] + 3 * [variance]
    return np.asarray(covariance)


@compile_fast_kernel
def _sum_region_gradients(table: Float32s, observations: Array, width: int, height: int) -> Floats:
    sums, last = np.zeros((_REGIONS_PER_AXIS**2, CAMERA_STATE_SIZE)), _REGIONS_PER_AXIS - 1
    for i in range(len(observations)):
        column = min(max(int(observations[i].u * _REGIONS_PER_AXIS / width), 0), last)
        row = min(max(int(observations[i].v * _REGIONS_PER_AXIS / height), 0), last)
        for j in range(CAMERA_STATE_SIZE):
            gradient = table[i // FLOAT_LANE_COUNT, GRADIENT + j, i % FLOAT_LANE_COUNT]
            sums[row * _REGIONS_PER_AXIS + column, j] += gradient
    return sums
