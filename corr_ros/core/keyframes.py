"""The keyframe records that the odometry delivers to SLAM.

A keyframe's camera frame has the axes of its delivered image. Rays are (x/z, y/z). Lengths are in
the units of the keyframe's segment.
"""

from dataclasses import dataclass

import numpy as np

from corr_ros.core.types import View
from corr_ros.geometry.arrays import Array, Bools, Bytes, Float32s, Floats
from corr_ros.geometry.similarities import remove_scales

# A landmark ID is the ID of its host keyframe, shifted by this, plus its index in that keyframe.
LANDMARK_INDEX_BITS = 16

# One landmark as observed in one keyframe. Map files store this dtype.
KEYFRAME_POINT_DTYPE = np.dtype(
    [
        ("landmark_id", "<i8"),
        ("ray", "<f4", 2),  # corrected for the rolling shutter and the self-calibration
        ("measured_ray", "<f4", 2),
        ("whitening", "<f4", 3),  # xx, yx and yy of the inverse Cholesky factor of its covariance
        ("measured_inverse_depth", "<f4"),  # from the right image or the depth image
        ("depth_weight", "<f4"),  # its inverse standard deviation; 0 if it was not measured
        ("inverse_depth", "<f4"),  # the estimate from all observations
        ("inverse_depth_variance", "<f4"),
    ]
)


@dataclass(frozen=True, slots=True, eq=False)
class KeyframeRecord:
    """A keyframe that the odometry's bundle adjustment no longer moves."""

    keyframe_id: int  # increases, and is never reused in a map
    segment_id: int  # changes whenever the odometry starts a new local map
    view: View  # of `image`
    image: Bytes  # (H, W), at the odometry's working size
    points: Array  # (N,) KEYFRAME_POINT_DTYPE
    range_points: Float32s  # (M, 3) sampled from the depth image; empty without one
    ray_correction: Floats  # (7,) from `ray` to `measured_ray`
    has_rolling_shutter: bool  # by the self-calibration so far
    velocity: Floats  # (3,) per second, in the camera frame
    noise_px: float  # standard deviation of the tracking residuals
    scene_depth: float  # median depth of the landmarks
    segment_from_camera: Floats  # (4, 4)
    previous_from_camera: Floats | None  # (4, 4); None for the first keyframe of a segment
    # (2, 4, 4): `segment_from_camera` as the preceding frames were tracked against it, and as the
    # following ones were. The keyframe's first bundle adjustment lies between the two.
    tracked_poses: Floats

    @property
    def focal_px(self) -> float:
        assert self.view.camera is not None
        return self.view.camera.focal_px


@dataclass(frozen=True, slots=True, eq=False)
class SegmentState:
    """What the odometry knew about a segment at one of its frames."""

    segment_id: int
    world_from_segment: Floats  # (4, 4) similarity
    has_depth_sensor: bool = False  # stereo or RGB-D: the segment's unit is the metre
    is_metric: bool = False  # the world's unit is the metre
    gravity: Floats | None = None  # (3,) unit vector in the world, with an IMU
    is_continuous: bool = False  # the IMU or the wheels bridged the gap to the preceding segment

    def transform_pose(self, world_from_camera: Floats) -> Floats:
        """Return the rigid `segment_from_camera` of a reported pose."""
        return remove_scales(np.linalg.solve(self.world_from_segment, world_from_camera))


def has_known_depth(points: Array, max_relative_std: float = 0.2) -> Bools:
    """Return which `points` have a depth whose relative uncertainty is within the bound."""
    max_std = max_relative_std * points["inverse_depth"]
    return np.asarray(np.sqrt(points["inverse_depth_variance"]) < max_std)


def compute_positions(points: Array) -> Floats:
    """Return the (N, 3) positions of `points` in their keyframe's camera frame."""
    rays = np.column_stack([points["ray"], np.ones(len(points))])
    return np.asarray(rays / points["inverse_depth"][:, None])
