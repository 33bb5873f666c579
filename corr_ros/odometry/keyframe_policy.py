"""Keyframe selection."""

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.local_map import LocalMap
from corr_ros.odometry.motion_model import compute_image_motion_rad
from corr_ros.odometry.tracker import TrackingResult

_MIN_TRACKED_CELL_FRACTION = 0.65  # of the cells that had a landmark
# An IMU constrains the motion between keyframes, which can therefore be further apart.
_MIN_INERTIAL_CELL_FRACTION, _INERTIAL_PARALLAX_FACTOR = 0.6, 1.5
_MIN_STATIONARY_CELL_FRACTION = 0.5  # lower, because occlusion is the likelier cause at rest
_MAX_STATIONARY_MOTION_RAD = 0.01


def is_camera_stationary(relative_pose: Floats, inverse_depth: float) -> bool:
    """Return whether `relative_pose` (4, 4) causes negligible image motion at `inverse_depth`."""
    return compute_image_motion_rad(relative_pose, inverse_depth) < _MAX_STATIONARY_MOTION_RAD


class KeyframePolicy:
    """Adds a keyframe after enough parallax, or when too few grid cells retain a landmark."""

    def __init__(self, config: OdometryConfig, local_map: LocalMap) -> None:
        self.config, self.local_map = config, local_map

    def should_add_keyframe(self, track: TrackingResult, is_imu_fused: bool = False) -> bool:
        """Return whether the frame of `track` should become a keyframe; update the peak
        cell count.
        """
        local_map = self.local_map
        keyframe = local_map.keyframes[local_map.active_slots[-1]]
        relative_pose = invert_pose(local_map.poses[local_map.active_slots[-1]]) @ track.pose
        parallax = np.linalg.norm(relative_pose[:3, 3]) * local_map.typical_inverse_depth
        cell_count = local_map.count_occupied_cells(track.observations.compress(track.is_inlier))
        keyframe.max_tracked_cell_count = max(keyframe.max_tracked_cell_count, cell_count)
        if is_camera_stationary(relative_pose, local_map.typical_inverse_depth):
            return bool(
                cell_count < _MIN_STATIONARY_CELL_FRACTION * keyframe.max_tracked_cell_count
            )
        max_parallax, min_fraction = self.config.keyframe_parallax, _MIN_TRACKED_CELL_FRACTION
        if is_imu_fused:
            max_parallax *= _INERTIAL_PARALLAX_FACTOR
            min_fraction = _MIN_INERTIAL_CELL_FRACTION
        return bool(
            parallax > max_parallax or cell_count < min_fraction * keyframe.occupied_cell_count
        )
