"""Conversion of poses in successive segments to one continuous trajectory of the optical frame."""

import numpy as np

from corr_ros.core.estimates import Increment, ScaleEstimate
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.mounting import (
    compute_twist,
    rotate_covariance,
    transform_increment_covariance,
)
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.odometry.motion_bias import ConstantBias, compute_bias_covariances

_ORIGIN_COVARIANCE = 1e-12 * np.eye(6)
# Motion that may occur while tracking is lost (m/s, rad/s), in addition to the latest speeds.
_UNOBSERVED_SPEED_STD = np.array([0.5, 0.5, 0.5, 0.3, 0.3, 0.3])
_MAX_UNOBSERVED_S = 10.0


class TrajectoryBuilder:
    """Accumulates poses and covariances. Each covariance is in the axes of its optical frame.

    `sensor_scale_std` is the relative error of the lengths that the camera itself measures.
    """

    def __init__(self, sensor_scale_std: float) -> None:
        self._sensor_scale_std = sensor_scale_std
        self.reset_count = 0
        self.pose = np.eye(4)  # the last world_from_camera
        self.increment: Increment | None = None
        self.world_from_segment = np.eye(4)  # applies after `scale`
        self.scale = 1.0  # world units per unit of the segment
        self._scale_relative_std = 0.0
        self._constant_bias = ConstantBias()
        self._unit_ratio = 1.0  # the segment's units per unit of the first one before a handover
        self._anchor_position = self._last_position = np.zeros(3)  # in the segment
        self._image_from_optical = np.eye(4)
        self._stamp_ns: int | None = None
        self._speeds = np.zeros(6)
        self._tracking_covariance = _ORIGIN_COVARIANCE  # of the last pose relative to the segment
        self._drift_covariance = _ORIGIN_COVARIANCE  # of the segment in the world, at the last pose

    @property
    def covariance(self) -> Floats:
        covariance = rotate_covariance(
            self.pose, self._drift_covariance + self._tracking_covariance
        )
        return np.asarray(covariance + self._constant_bias.errors @ self._constant_bias.errors.T)

    @property
    def continuous_scale(self) -> float:
        """`scale`, in a unit that does not change when a segment continues the previous one."""
        return self.scale * self._unit_ratio

    @property
    def world_from_segment_similarity(self) -> Floats:
        return np.asarray(self.world_from_segment * [self.scale, self.scale, self.scale, 1])

    def set_scale(self, estimate: ScaleEstimate, is_retroactive: bool) -> None:
        """Apply `estimate` to later motion; if `is_retroactive`, since the segment's start."""
        scale, self._scale_relative_std = estimate
        pivot = self._anchor_position if is_retroactive else self._last_position
        rotation, change = self.world_from_segment[:3, :3], scale - self.scale
        translation = self.world_from_segment[:3, 3] - change * rotation @ pivot
        self.world_from_segment = make_pose(rotation, translation)
        if is_retroactive:
            position = translation + scale * rotation @ self._last_position
            self.pose = make_pose(self.pose[:3, :3], position)
            offset = scale * rotation @ (self._last_position - pivot)
            self._constant_bias.rescale_lengths(
                scale / self.scale, self._scale_relative_std * offset
            )
            self._drift_covariance = _scale_covariance(self._drift_covariance, scale / self.scale)
            self._tracking_covariance = _scale_covariance(
                self._tracking_covariance, scale / self.scale
            )
        self.scale = scale

    def start_segment(
        self,
        segment_from_image: Floats,
        image_from_optical: Floats,
        stamp_ns: int,
        scale: ScaleEstimate | None,
    ) -> None:
        """Anchor a new segment so that `segment_from_image` (4, 4) is the last reported pose.

        With the new segment's `scale`, the trajectory is continuous. Without it, the motion since
        that pose is unknown, which counts as a reset.
        """
        if scale is not None:
            self._unit_ratio *= self.scale / scale.metres_per_unit
            self.scale, self._scale_relative_std = scale
        self._image_from_optical = make_pose(image_from_optical)
        self._anchor_position = self._last_position = segment_from_image[:3, 3]
        self.world_from_segment = self.pose @ invert_pose(
            self._scale_pose(segment_from_image) @ self._image_from_optical
        )
        if scale is not None:
            self.accumulate_keyframe_error()
            self._tracking_covariance = _ORIGIN_COVARIANCE
            return
        if self._stamp_ns is not None:
            self.reset_count += 1
            unobserved_s = min(abs(stamp_ns - self._stamp_ns) / 1e9, _MAX_UNOBSERVED_S)
            self._drift_covariance = self._drift_covariance + np.diag(
                ((self._speeds + _UNOBSERVED_SPEED_STD) * unobserved_s) ** 2
            )
        self._stamp_ns, self.increment = stamp_ns, None
        self._scale_relative_std, self._unit_ratio = 0.0, 1.0

    def append_pose(
        self,
        segment_from_image: Floats,
        covariance: Floats,
        correction: Floats,
        noise_rad: float,
        inverse_depth: float,
        stamp_ns: int,
    ) -> None:
        """Append the pose `segment_from_image` (4, 4), with `covariance` (6, 6) in the image's
        axes.

        `correction` (4, 4) is the step that bundle adjustment has since applied to the previous
        pose. `noise_rad` is the standard deviation of the landmarks' residuals, and
        `inverse_depth` their typical inverse depth.
        """
        assert self._stamp_ns is not None
        self._last_position = segment_from_image[:3, 3]
        covariance, correction = (
            _scale_covariance(covariance, self.scale),
            self._scale_pose(correction),
        )
        pose = (
            self.world_from_segment
            @ self._scale_pose(segment_from_image)
            @ self._image_from_optical
        )
        previous_from_camera = invert_pose(self.pose) @ pose
        camera_from_previous = invert_pose(previous_from_camera)
        tracking_covariance = rotate_covariance(self._image_from_optical.T, covariance)
        correction_twist = compute_twist(
            self._image_from_optical.T @ correction @ self._image_from_optical
        )
        previous_covariance = transform_increment_covariance(
            camera_from_previous,
            self._tracking_covariance + np.outer(correction_twist, correction_twist),
        )
        duration_s = (stamp_ns - self._stamp_ns) / 1e9
        twist = compute_twist(previous_from_camera)
        scale_std = max(self._scale_relative_std, self._sensor_scale_std)
        bias_covariance, drift_covariance = compute_bias_covariances(
            twist, duration_s, noise_rad, inverse_depth / self.scale, self._scale_relative_std
        )
        self._constant_bias.add_step(pose[:3, :3], twist, scale_std)
        self.increment = Increment(
            previous_from_camera,
            tracking_covariance + previous_covariance + bias_covariance,
            duration_s,
        )
        self._speeds = np.abs(twist) / duration_s
        self._drift_covariance = (
            transform_increment_covariance(camera_from_previous, self._drift_covariance)
            + drift_covariance
        )
        self.pose, self._tracking_covariance, self._stamp_ns = pose, tracking_covariance, stamp_ns

    def accumulate_keyframe_error(self) -> None:
        """Add the last pose's covariance to the drift, because that pose became a keyframe."""
        self._drift_covariance = self._drift_covariance + self._tracking_covariance

    def _scale_pose(self, pose: Floats) -> Floats:
        return make_pose(pose[:3, :3], self.scale * pose[:3, 3])


def _scale_covariance(covariance: Floats, scale: float) -> Floats:
    units = np.array([scale, scale, scale, 1, 1, 1])
    return np.asarray(covariance * units * units[:, None])
