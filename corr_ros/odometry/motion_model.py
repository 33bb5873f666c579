"""Pose prediction, from the latest velocity or from the global shift of the image."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.mounting import compute_twist
from corr_ros.geometry.poses import (
    compute_rotation_angle_rad,
    convert_rotation_to_vector,
    convert_vector_to_rotation,
    invert_pose,
    make_pose,
    make_skew_matrix,
)
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, StackedPyramid, get_level_image
from corr_ros.odometry.self_calibration import AngularVelocityEstimate

UNKNOWN_ANGULAR_VELOCITY = AngularVelocityEstimate(np.zeros(3), 1.0)
_MAX_EXTRAPOLATION_S = 2.0
_ANGULAR_VELOCITY_RELATIVE_STD = 0.15  # at a frame, relative to the mean between two frames


@dataclass(slots=True)
class ConstantVelocityModel:
    """The state of the last tracked frame, in the local map's coordinates."""

    pose: Floats
    stamp_ns: int
    pyramid: StackedPyramid
    twist: Floats = field(default_factory=lambda: np.zeros(6))  # per second

    def update_state(self, pose: Floats, stamp_ns: int, pyramid: StackedPyramid) -> None:
        self.twist = compute_twist(invert_pose(self.pose) @ pose) / self.compute_elapsed_s(stamp_ns)
        self.pose, self.stamp_ns, self.pyramid = pose, stamp_ns, pyramid

    def predict_angular_velocity(self, pose: Floats, stamp_ns: int) -> AngularVelocityEstimate:
        """Return the angular velocity of the next frame, given its `pose` (4, 4) at `stamp_ns`."""
        rotation_vector = convert_rotation_to_vector(self.pose[:3, :3].T @ pose[:3, :3])
        rate_rad_s = rotation_vector / self.compute_elapsed_s(stamp_ns)
        return AngularVelocityEstimate(
            rate_rad_s,
            math.dist(rate_rad_s, self.twist[3:]) / 2
            + _ANGULAR_VELOCITY_RELATIVE_STD * math.hypot(*rate_rad_s),
        )

    def compute_elapsed_s(self, stamp_ns: int) -> float:
        return (stamp_ns - self.stamp_ns) / 1e9

    def predict_pose(self, stamp_ns: int) -> Floats:
        """Return the (4, 4) world_from_camera at `stamp_ns`, extrapolated at constant velocity."""
        step = self.twist * min(self.compute_elapsed_s(stamp_ns), _MAX_EXTRAPOLATION_S)
        translation = step[:3] + make_skew_matrix(step[3:] / 2) @ step[:3]
        return np.asarray(self.pose @ make_pose(convert_vector_to_rotation(step[3:]), translation))

    def predict_pose_from_image_shift(self, pyramid: StackedPyramid, focal_px: float) -> Floats:
        """Return the (4, 4) pose for a pure pan and tilt, by phase correlation with `pyramid`."""
        before, after = (
            _compute_high_pass_thumbnail(frame_pyramid) for frame_pyramid in (self.pyramid, pyramid)
        )
        window = cv2.createHanningWindow(before.shape[::-1], cv2.CV_32F)
        shift = np.nan_to_num(cv2.phaseCorrelate(before, after, window)[0])
        pan, tilt = np.arctan(shift * (1 << LEVEL_COUNT - 1) / focal_px)
        return np.asarray(self.pose @ make_pose(convert_vector_to_rotation([tilt, -pan, 0])))


def compute_image_motion_rad(relative_pose: Floats, inverse_depth: float) -> float:
    """Return a bound on the angle by which `relative_pose` moves a point at `inverse_depth`."""
    parallax = math.hypot(*relative_pose[:3, 3].tolist()) * inverse_depth
    return parallax + compute_rotation_angle_rad(relative_pose[:3, :3])


def interpolate_angular_velocity(
    before: AngularVelocityEstimate, after: AngularVelocityEstimate
) -> AngularVelocityEstimate:
    """Return the angular velocity at a frame, from those of the steps `before` and `after` it."""
    if before is UNKNOWN_ANGULAR_VELOCITY:
        return after
    rate_rad_s = (before.rate_rad_s + after.rate_rad_s) / 2
    return AngularVelocityEstimate(
        rate_rad_s,
        math.dist(before.rate_rad_s, after.rate_rad_s) / 4
        + _ANGULAR_VELOCITY_RELATIVE_STD * math.hypot(*rate_rad_s),
    )


def _compute_high_pass_thumbnail(pyramid: StackedPyramid) -> Array:
    thumbnail = get_level_image(pyramid, LEVEL_COUNT - 1).astype(np.float32)
    return np.asarray(thumbnail - cv2.blur(thumbnail, (9, 9)))
