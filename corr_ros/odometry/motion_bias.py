"""Systematic errors of the estimated motion, in each increment and over the whole trajectory."""

import math
from dataclasses import replace

import numpy as np

from corr_ros.core.estimates import PoseEstimate
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import make_skew_matrix
from corr_ros.odometry.tracker import TrackingResult

# Errors of calibration and of the map bias the motion in proportion to its size. Their only
# symptom is the angular residual of the landmarks, so each variance is proportional to it. These
# deviations, at the reference residual, are fitted to rendered runs with calibration errors.
_REFERENCE_NOISE_RAD = 3e-4
_SCALE_STD = 0.0098  # of the translation, along it
_DIRECTION_STD = 0.0041  # of the translation and of the rotation, in any direction
_PIVOT_STD = 0.0008  # translation, relative to the arc that the rotation sweeps in the scene
_ROTATION_DRIFT_STD = 0.0002  # rotation, relative to the parallax
_BIAS_CORRELATION_S = 1.0
# Constant errors leave no residual, and grow linearly along the trajectory. Their deviations are
# fitted likewise, except that of a depth camera's gain, which is a typical specification.
_AXIS_STD_RAD, _ROTATION_GAIN_STD = 0.003, 0.002
BASELINE_SCALE_STD, DEPTH_SCALE_STD = 0.004, 0.01
_AXIAL_STD_PER_SHEAR = 0.14  # relative to the scene's depth; fitted to rendered runs
_WIDE_BASELINE = 0.08  # relative to the scene's depth
_POSITION_IDENTITY = np.diag([1.0, 1, 1, 0, 0, 0])


class ConstantBias:
    """The pose's error, in world axes, at one standard deviation of each constant bias.

    The columns of `errors` (6, 5) are three rotations of the camera's axes, the gain of rotations,
    and the scale.
    """

    def __init__(self) -> None:
        self.errors = np.zeros((6, 5))

    def add_step(self, world_from_camera: Floats, twist: Floats, scale_std: float) -> None:
        """Add the step `twist` (6,), which ends at the rotation `world_from_camera` (3, 3)."""
        errors, (translation, rotation) = self.errors, twist.reshape(2, 3) @ world_from_camera.T
        translation_skew, axes = make_skew_matrix(translation), _AXIS_STD_RAD * world_from_camera
        errors[:3] -= translation_skew @ errors[3:]
        errors[:3, :3] += translation_skew @ axes
        errors[3:, :3] += make_skew_matrix(rotation) @ axes
        errors[3:, 3] += _ROTATION_GAIN_STD * rotation
        errors[:3, 4] += scale_std * translation

    def rescale_lengths(self, factor: float, scale_error: Floats) -> None:
        """Multiply lengths by `factor`, whose own uncertainty adds `scale_error` (3,)."""
        self.errors[:3] *= factor
        self.errors[:3, 4] += scale_error


class InitialDirectionBias:
    """The direction error of a new monocular map, until its baseline is wide.

    Over a short baseline, parallax cannot be separated from a rolling shutter's shear. Later views
    correct the map, so the error does not accumulate.
    """

    def __init__(self) -> None:
        self._max_shear = self._max_baseline = 0.0

    def widen_covariances(
        self, estimate: PoseEstimate, track: TrackingResult, inverse_depth: float, scale: float
    ) -> PoseEstimate:
        """Return `estimate` of `track` with that error. `scale` converts the map's lengths."""
        distance, increment = math.hypot(*track.pose[:3, 3]), estimate.increment
        self._max_baseline = max(self._max_baseline, distance * inverse_depth)
        if increment is None or not 0 < self._max_baseline < _WIDE_BASELINE:
            return estimate
        self._max_shear = max(self._max_shear, math.hypot(*track.ray_correction[:3]))
        relative = min(self._max_shear / self._max_baseline, 1.0) ** 2 * _POSITION_IDENTITY
        step = increment.previous_from_camera[:3, 3]
        increment = replace(increment, covariance=increment.covariance + step @ step * relative)
        covariance = estimate.covariance + (scale * distance) ** 2 * relative
        return replace(estimate, covariance=covariance, increment=increment)


def add_axial_uncertainty(
    estimate: PoseEstimate, ray_correction: Floats, depth: float
) -> PoseEstimate:
    """Return `estimate` with the error along its optical axis that a rolling shutter causes.

    The shutter stretches the image as an approach does, so an error of `ray_correction` moves the
    camera along that axis. The error varies slowly, and does not accumulate.
    """
    std = _AXIAL_STD_PER_SHEAR * math.hypot(*ray_correction[:3].tolist()) * depth
    error, covariance = std * estimate.world_from_camera[:3, 2], estimate.covariance.copy()
    covariance[:3, :3] += error[:, None] * error
    return replace(estimate, covariance=covariance)


def compute_bias_covariances(
    twist: Floats, duration_s: float, noise_rad: float, inverse_depth: float, scale_std: float
) -> tuple[Floats, Floats]:
    """Return two (6, 6) covariances of the systematic error of the step `twist`.

    The first is for an increment. The second omits the errors that leave no residual, which a pose
    gets from `ConstantBias`. A filter takes increments as independent, though a bias persists, so
    each variance is scaled to make the sum over one correlation time correct.
    """
    translation, rotation = twist[:3], twist[3:]
    squared_length, squared_angle = translation @ translation, rotation @ rotation
    position_variance = (
        _DIRECTION_STD**2 * squared_length + (_PIVOT_STD / inverse_depth) ** 2 * squared_angle
    )
    rotation_variance = (
        _DIRECTION_STD**2 * squared_angle
        + (_ROTATION_DRIFT_STD * inverse_depth) ** 2 * squared_length
    )
    step_count, along = max(_BIAS_CORRELATION_S / duration_s, 1.0), np.zeros((6, 6))
    along[:3, :3] = step_count * translation[:, None] * translation
    reference = _SCALE_STD**2 * along
    reference.flat[::7] += step_count * np.array(3 * [position_variance] + 3 * [rotation_variance])
    noise_ratio = noise_rad / _REFERENCE_NOISE_RAD
    drift = noise_ratio * reference + scale_std**2 * along
    return drift + max(1 - noise_ratio, 0.0) * reference, drift
