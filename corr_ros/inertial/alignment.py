"""Batch alignment of visual poses with IMU samples, which initialises the filter or finds a fault.

Poses are map_from_camera, with positions in map units and times on the camera's clock.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import convert_rotation_to_vector, invert_pose
from corr_ros.inertial.preintegration import GRAVITY_M_S2, GYROSCOPE_COLUMNS, preintegrate
from corr_ros.inertial.samples import MAX_TIME_OFFSET_S

ACCELEROMETER_BIAS_STD = 0.1  # m/s^2
_TIME_OFFSET_STEP_S = 0.004
_RESOLVED_TIME_OFFSET_S = 0.03  # an offset is observed if this error doubles the residual variance
_MIN_INTERVAL_COUNT = 8  # for a fault
_MIN_OFFSET_INTERVAL_COUNT, _EARLY_COST_RATIO = 4, 10.0  # fewer intervals need stronger evidence
_NEGLIGIBLE_RATE_RAD_S = 0.05  # an unknown time offset then tilts gravity by under 0.4 degrees
_RATE_NOISE_RAD_S = 0.003
_MIN_DIAGNOSTIC_RATE_RAD_S = 0.04  # the variation of the rate below which faults are invisible
_MAX_UNEXPLAINED_VARIANCE = 0.2
_MAX_ROTATION_ERROR_RAD = math.radians(6)
_MAX_GYROSCOPE_BIAS_RAD_S = 0.35
# Positions are differenced over a baseline at which their noise adds at most this acceleration.
# More noise would bias the scale towards zero.
_MIN_BASELINE_S, _MAX_VISUAL_NOISE_M_S2 = 0.4, 0.03
_SECOND_DIFFERENCE_GAIN = math.sqrt(6)
_MIN_ACCELERATION_STD = 0.02  # m/s^2
_MAX_ACCELERATION_ERROR = 0.4  # in m/s^2, plus this fraction of the acceleration
_ACCELEROMETER_MESSAGE = (
    "the accelerometer does not follow the camera's motion; check its signs and axes"
)


class RotationAlignment(NamedTuple):
    time_offset_s: float
    is_time_offset_observed: bool
    is_conclusive: bool  # False: too few poses to exclude a time offset that matters
    gyroscope_bias_rad_s: Floats


class TranslationAlignment(NamedTuple):
    gravity_m_s2: Floats  # in map axes
    scale: float  # metres per map unit
    scale_relative_std: float


def align_rotations(
    samples: Floats, times_s: Floats, poses: Floats, imu_from_camera: Floats, time_offset_s: float
) -> RotationAlignment | str:
    """Fit the gyroscope to the rotations between `poses` (N, 4, 4); return a fault if it differs.

    The prior `time_offset_s` is retained unless the motion resolves another.
    """
    rotations = poses[:, :3, :3] @ imu_from_camera[:3, :3].T
    durations_s = np.diff(times_s)[:, None]
    visual = np.array([convert_rotation_to_vector(a.T @ b) for a, b in pairwise(rotations)])
    visual /= durations_s
    offsets_s = np.arange(-MAX_TIME_OFFSET_S, MAX_TIME_OFFSET_S + 1e-9, _TIME_OFFSET_STEP_S)
    offsets_s = np.append(offsets_s, time_offset_s)
    rates = samples[:, GYROSCOPE_COLUMNS]
    angles = np.cumsum((rates[1:] + rates[:-1]) / 2 * np.diff(samples[:, :1], axis=0), axis=0)
    query_s = offsets_s[:, None] + times_s
    integrals = np.stack([np.interp(query_s, samples[1:, 0], axis) for axis in angles.T], axis=-1)
    measured = np.diff(integrals, axis=1) / durations_s  # (offset, interval, 3)
    is_slow = np.linalg.norm(visual, axis=1).max() < _NEGLIGIBLE_RATE_RAD_S
    biases = (measured - visual).mean(axis=1)
    measured, visual = measured - measured.mean(axis=1, keepdims=True), visual - visual.mean(axis=0)
    costs = np.square(measured - visual).sum(axis=2).mean(axis=1) + _RATE_NOISE_RAD_S**2
    if len(visual) >= _MIN_INTERVAL_COUNT and (
        error_message := _diagnose_rates(measured, visual, costs)
    ):
        return error_message
    best = int(costs.argmin())
    is_distant = np.abs(offsets_s - offsets_s[best]) > _RESOLVED_TIME_OFFSET_S
    is_long = len(visual) >= _MIN_INTERVAL_COUNT
    is_observed = len(visual) >= _MIN_OFFSET_INTERVAL_COUNT and bool(
        costs[is_distant].min() > (2 if is_long else _EARLY_COST_RATIO) * costs[best]
    )
    best = best if is_observed else -1
    if (bias_rad_s := np.linalg.norm(biases[best])) > _MAX_GYROSCOPE_BIAS_RAD_S:
        return (
            f"the gyroscope differs from the camera's rotation by {bias_rad_s:.2g} rad/s; "
            "check that it reports radians, not degrees, and its axes"
        )
    is_conclusive = is_observed or is_long or bool(is_slow)
    return RotationAlignment(float(offsets_s[best]), is_observed, is_conclusive, biases[best])


def _diagnose_rates(measured: Floats, visual: Floats, costs: Floats) -> str:
    """Return why no offset's `measured` (M, N, 3) rates match the `visual` (N, 3) ones, or ""."""
    variance = np.square(visual).sum(axis=1).mean()
    if variance < _MIN_DIAGNOSTIC_RATE_RAD_S**2:
        return ""
    measured_variances = np.square(measured).sum(axis=2).mean(axis=1)
    if 35 < math.sqrt(measured_variances[-1] / variance) < 90:
        return "the gyroscope reports degrees per second, not radians"
    # The residual under the best orthogonal matrix, from the singular values of the correlation.
    correlations = np.linalg.svd(visual.T @ measured / len(visual), compute_uv=False).sum(axis=1)
    rotated_cost = (variance + measured_variances - 2 * correlations).min()
    cost = costs.min() - _RATE_NOISE_RAD_S**2
    angle_rad = 2 * math.asin(min(math.sqrt(max(cost - rotated_cost, 0) / variance) / 2, 1))
    if angle_rad > _MAX_ROTATION_ERROR_RAD and rotated_cost < 0.25 * cost:
        return (
            f"the gyroscope's axes differ from the camera's by at least "
            f"{math.degrees(angle_rad):.0f} degrees; check the camera-IMU transform and the axes"
        )
    if cost > _MAX_UNEXPLAINED_VARIANCE * variance:
        return (
            f"the gyroscope does not follow the camera's rotation within {MAX_TIME_OFFSET_S:g} s; "
            "check that both use one clock and are rigidly connected"
        )
    return ""


def align_translations(
    samples: Floats,
    times_s: Floats,
    poses: Floats,
    imu_from_camera: Floats,
    rotation: RotationAlignment,
    scale_prior: tuple[float, float] | None,
    position_std: float,
) -> TranslationAlignment | str:
    """Fit gravity, scale and accelerometer bias to the accelerations of `poses` (N >= 3, 4, 4).

    `scale_prior` is a scale and its relative standard deviation, and `position_std` the noise of
    the poses in map units. Return a fault if no fit exists.
    """
    camera_from_imu = invert_pose(imu_from_camera)
    rotations = poses[:, :3, :3] @ camera_from_imu[:3, :3]
    biases = np.concatenate([rotation.gyroscope_bias_rad_s, np.zeros(3)])
    # Columns: the double integral of the specific force, and minus its derivative by the bias.
    integrals, velocity = np.zeros((len(poses), 3, 4)), np.zeros((3, 4))
    for i, (start_s, end_s) in enumerate(pairwise(times_s + rotation.time_offset_s)):
        step = preintegrate(samples, start_s, end_s, biases)
        position = rotations[i] @ np.column_stack([step.position, step.rotation_double_integral])
        integrals[i + 1] = integrals[i] + (end_s - start_s) * velocity + position
        velocity += rotations[i] @ np.column_stack([step.velocity, step.rotation_integral])
    integrals[:, :, 0] -= poses[:, :3, :3] @ camera_from_imu[:3, 3]
    values = np.concatenate([poses[:, :3, 3:], integrals], axis=2)
    interval_s, max_stride = float(np.median(np.diff(times_s))), max(len(poses) // 4, 1)
    scale = abs(_fit_accelerations(times_s, values, max_stride, scale_prior)[0][0])
    noise_m = _SECOND_DIFFERENCE_GAIN * position_std * scale
    baseline_s = max(math.sqrt(noise_m / _MAX_VISUAL_NOISE_M_S2), _MIN_BASELINE_S)
    stride = max(min(round(baseline_s / interval_s), max_stride), 1)
    solution, scale_std, residual_std, acceleration_std = _fit_accelerations(
        times_s, values, stride, scale_prior
    )
    scale, max_residual = float(solution[0]), _MAX_ACCELERATION_ERROR * (1 + acceleration_std)
    max_residual += 2 * noise_m / (stride * interval_s) ** 2
    if residual_std > max_residual or scale < -10 * scale_std:
        return _ACCELEROMETER_MESSAGE
    gravity = solution[1:4] * GRAVITY_M_S2 / np.linalg.norm(solution[1:4])
    return TranslationAlignment(gravity, scale, scale_std / scale if scale > 0 else math.inf)


def _fit_accelerations(
    times_s: Floats, values: Floats, stride: int, scale_prior: tuple[float, float] | None
) -> tuple[Floats, float, float, float]:
    """Fit the second differences of `values` (N, 3, 5): positions, then the IMU's integrals.

    Return (7,) scale, gravity and bias, and the standard deviations of the scale, of the residual
    and of the visual acceleration.
    """
    accelerations = _compute_second_derivatives(times_s, values, stride)
    # scale * visual acceleration - gravity + rotation @ bias = specific force
    visual, forces = accelerations[:, :, :1], accelerations[:, :, 1].ravel()
    identities = np.broadcast_to(np.eye(3), (len(visual), 3, 3))
    design = np.concatenate([visual, -identities, accelerations[:, :, 2:]], axis=2).reshape(-1, 7)
    prior_information = np.array([1e-12, 0, 0, 0, *[ACCELEROMETER_BIAS_STD**-2] * 3])
    prior_mean = np.zeros(7)
    if scale_prior is not None:
        prior_mean[0], prior_information[0] = scale_prior[0], math.prod(scale_prior) ** -2
    solution = prior_mean.copy()
    solution[1:4] = (prior_mean[0] * visual[:, :, 0] - accelerations[:, :, 1]).mean(axis=0)
    residual_std = _MIN_ACCELERATION_STD
    for _ in range(4):
        weight = 1 / (stride * max(residual_std, _MIN_ACCELERATION_STD) ** 2)  # intervals overlap
        down = np.zeros(7)
        down[1:4] = solution[1:4] / max(np.linalg.norm(solution[1:4]), 1e-9)
        information = weight * design.T @ design + np.diag(prior_information)
        covariance = np.linalg.inv(information + 1e4 * np.outer(down, down))
        solution = covariance @ (
            weight * design.T @ forces + prior_information * prior_mean + 1e4 * GRAVITY_M_S2 * down
        )
        residual_std = float(np.sqrt(np.square(design @ solution - forces).mean()))
    acceleration_std = float(abs(solution[0]) * visual.std(axis=0).mean())
    return solution, math.sqrt(covariance[0, 0]), residual_std, acceleration_std


def _compute_second_derivatives(times_s: Floats, values: Floats, stride: int) -> Floats:
    """Return the divided second differences of `values` (N, 3, M), over `stride` rows."""
    durations_s = (times_s[stride:] - times_s[:-stride])[:, None, None]
    slopes = (values[stride:] - values[:-stride]) / durations_s
    spans_s = durations_s[stride:] + durations_s[:-stride]
    return np.asarray(2 * (slopes[stride:] - slopes[:-stride]) / spans_s)
