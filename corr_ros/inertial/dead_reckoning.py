"""Prediction in a map that has been lost, which also gives the next monocular map its scale."""

import math

from corr_ros.core.estimates import ScaleEstimate
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import compute_rotation_angle_rad, invert_pose
from corr_ros.inertial.filter import InertialFilter, NoiseModel, Prediction
from corr_ros.inertial.history import PoseHistory
from corr_ros.inertial.state import VELOCITY

_MIN_PARALLAX = 0.05
_NEW_MAP_SCALE_STD = 0.05  # its first bundle adjustments change its scale
_MAX_SCALE_STD = 0.25
# A map that mistakes a part of the parallax for a rotation has the same error in its scale.
_MAX_ROTATION_ERROR_PER_PARALLAX, _MAX_DIRECTION_ERROR_RAD = 0.15, 0.15


class DeadReckoning:
    def __init__(self, inertial_filter: InertialFilter, noise: NoiseModel) -> None:
        self._filter, self._noise = inertial_filter, noise
        self._prediction: Prediction | None = None
        self._reference: tuple[float, Floats] | None = None  # a time, and the pose in metres

    def predict_state(self, samples: Floats, time_s: float) -> Prediction:
        self._filter.advance_state(samples, time_s, self._noise)
        self._prediction = self._filter.predict_state(samples, time_s, self._noise)
        return self._prediction

    def measure_scale(self, history: PoseHistory, inverse_depth: float) -> ScaleEstimate | None:
        """Compare the distance up to the last prediction with that tracked in `history`.

        `inverse_depth` is typical of the new map. Return None until the scale is precise enough,
        and discard the poses whose rotation or direction contradicts the prediction.
        """
        if self._prediction is None or not history.has_translation:
            return None
        state, time_s = self._prediction.state, float(history.times_s[-1])
        pose_m = state.map_from_camera
        pose_m[:3, 3] /= state.units_per_m
        if self._reference is None or self._reference[0] < history.times_s[0]:
            self._reference = time_s, pose_m
            history.remove_poses(time_s)
        start_s, start_pose_m = self._reference
        start_pose = history.poses[0]
        tracked, predicted = (
            invert_pose(start_pose) @ history.poses[-1],
            invert_pose(start_pose_m) @ pose_m,
        )
        distance, step_m = math.hypot(*tracked[:3, 3]), pose_m[:3, 3] - start_pose_m[:3, 3]
        if (parallax := distance * inverse_depth) < _MIN_PARALLAX:
            return None
        distance_m, velocity_covariance = (
            math.hypot(*step_m),
            self._prediction.covariance[VELOCITY, VELOCITY],
        )
        gain = (time_s - start_s) / (state.units_per_m * distance_m)
        rotation_error = compute_rotation_angle_rad(tracked[:3, :3].T @ predicted[:3, :3])
        direction_error = math.dist(tracked[:3, 3] / distance, predicted[:3, 3] / distance_m)
        direction_std = gain * math.sqrt(velocity_covariance.trace())
        if (
            rotation_error > _MAX_ROTATION_ERROR_PER_PARALLAX * parallax
            or direction_error > _MAX_DIRECTION_ERROR_RAD + 3 * direction_std
        ):
            self._reference = None  # later keyframes may repair the map
            return None
        std = gain * math.sqrt(step_m @ velocity_covariance @ step_m) / distance_m
        std = math.hypot(std, _NEW_MAP_SCALE_STD)
        return ScaleEstimate(distance_m / distance, std) if std < _MAX_SCALE_STD else None
