"""The reported pose of each frame: tracked in the local map, or predicted by the other sensors.

When a map is lost during bridging, the prediction continues in that map's coordinates until a new
map has a known scale. This handover keeps the trajectory continuous and metric.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from corr_ros.core.estimates import PoseEstimate, ScaleEstimate
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.core.types import Frame, Sensor, View
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.mounting import rotate_covariance
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.fusion.inertial import InertialCoupling
from corr_ros.odometry.fusion.scale import AuxiliaryScaleEstimator
from corr_ros.odometry.fusion.wheels import WheelMotionModel
from corr_ros.odometry.motion_bias import (
    BASELINE_SCALE_STD,
    DEPTH_SCALE_STD,
    InitialDirectionBias,
    add_axial_uncertainty,
)
from corr_ros.odometry.segment import TrackingSegment
from corr_ros.odometry.tracker import TrackingResult
from corr_ros.odometry.trajectory_builder import TrajectoryBuilder

_MAX_HANDOVER_S = 3.0  # by which the initialisation of a new map may extend `max_lost_s`
_HANDOVER_MESSAGE = "a new map is being initialised"


class _PosePrediction(NamedTuple):
    pose: Floats  # segment_from_image
    covariance: Floats  # (6, 6) in the image's axes
    source: str


class PoseReporter:
    """Only `add_frame` may run during mapping."""

    def __init__(self, config: OdometryConfig, sensor: Sensor) -> None:
        is_monocular = sensor == "mono"
        self._max_lost_s, self._is_monocular = config.max_lost_s, is_monocular
        self.trajectory = TrajectoryBuilder(
            DEPTH_SCALE_STD if sensor == "rgbd" else BASELINE_SCALE_STD
        )
        self.inertial = InertialCoupling(config, not is_monocular)
        self.is_anchored = False  # whether the current segment has a pose in the world
        self.is_handing_over = False
        self.correction = np.eye(4)  # the step of the last pose in bundle adjustment
        self._is_metric = not is_monocular
        self._wheels, self._scale_estimator = WheelMotionModel(), AuxiliaryScaleEstimator()
        self._initial_bias = InitialDirectionBias()
        self._measurements: AuxiliaryMeasurements | None = None
        self._image_from_optical = np.eye(3)
        self._tracked_pose = np.eye(4)  # the last one in the anchored segment
        self._prediction: _PosePrediction | None = None
        self._first_lost_ns: int | None = None  # of the frames since the last tracked one

    def add_frame(self, frame: Frame) -> None:
        """Accept the measurements of the other sensors in the calibrated `frame`."""
        assert frame.view.camera is not None
        self._image_from_optical = frame.view.camera.image_from_optical
        self.inertial.queue_samples(frame.imu)
        self._measurements = frame.auxiliary
        pose = None if frame.auxiliary is None else frame.auxiliary.wheel_odom_from_camera
        odom_from_image = None if pose is None else pose @ make_pose(self._image_from_optical.T)
        self._wheels.add_measurement(frame.view.stamp_ns, odom_from_image)

    def discard_map(self, is_bridged: bool) -> None:
        """Start a handover if the last pose `is_bridged`; otherwise the next pose is a reset."""
        self.inertial.start_map(is_bridged)
        self._scale_estimator, self.correction = AuxiliaryScaleEstimator(), np.eye(4)
        self._initial_bias = InitialDirectionBias()
        self.is_anchored, self.is_handing_over = False, is_bridged
        self._is_metric = is_bridged or not self._is_monocular

    def predict_pose(self, view: View, segment: TrackingSegment | None) -> Floats | None:
        """Adopt a known scale. Return the (4, 4) pose in `segment` that other sensors predict."""
        self.inertial.predict_state(view, self.is_handing_over)
        if segment is not None and self.is_anchored:
            self._tracked_pose = segment.motion_model.pose
            if self._is_monocular and (scale := self._get_scale()) is not None:
                self.trajectory.set_scale(scale, is_retroactive=not self._is_metric)
                self._is_metric = True
        self._prediction = self._select_prediction()
        extension_s = 0.0 if segment is None else _MAX_HANDOVER_S
        if self.is_handing_over and not self._can_bridge(view, extension_s):
            self.inertial.stop_dead_reckoning()
            self.is_handing_over, self._is_metric = False, not self._is_monocular
        return self._prediction.pose if self._prediction and self.is_anchored else None

    def bridge_frame(self, view: View, cause: str) -> PoseEstimate | None:
        """Return the predicted pose of `view`, which was not tracked because of `cause`."""
        if self._first_lost_ns is None:
            self._first_lost_ns = view.stamp_ns
        if not (self.is_handing_over or (self.is_anchored and self._can_bridge(view, 0.0))):
            return None
        assert self._prediction is not None
        pose, covariance, source = self._prediction
        correction, self.correction = self.correction if self.is_anchored else np.eye(4), np.eye(4)
        self.trajectory.append_pose(pose, covariance, correction, 0.0, 1.0, view.stamp_ns)
        warning = f"the pose is predicted from {source}: {cause}"
        return replace(self._build_estimate(view), is_bridged=True, warning=warning)

    def report_first_keyframe(self, view: View) -> PoseEstimate:
        """Return the pose of `view`, at which a segment has just been started."""
        if self.is_handing_over and (estimate := self.bridge_frame(view, _HANDOVER_MESSAGE)):
            return estimate
        self._anchor_segment(np.eye(4), view, None)
        return self._build_estimate(view)

    def report_track(
        self, segment: TrackingSegment, view: View, track: TrackingResult
    ) -> PoseEstimate:
        """Return the pose of `view`. Call this before `segment` accepts `track`."""
        local_map = segment.local_map
        if self._measurements is not None and self._is_monocular and segment.mapper.has_depths:
            self._scale_estimator.add_track(self._measurements, local_map, track)
        if self.is_handing_over and (estimate := self.bridge_frame(view, _HANDOVER_MESSAGE)):
            if (scale := self._get_scale()) is not None:
                self._anchor_segment(track.pose, view, scale)
            return estimate
        if not self.is_anchored:
            self._anchor_segment(track.pose, view, None)
            return self._build_estimate(view)
        step = invert_pose(self._tracked_pose) @ track.pose
        step[:3, 3] *= self.trajectory.scale
        self._wheels.mark_tracked(step if self._is_metric else None)
        self.trajectory.append_pose(
            track.pose,
            track.covariance,
            self.correction,
            track.noise_px / local_map.working_camera.focal_px,
            local_map.typical_inverse_depth,
            view.stamp_ns,
        )
        self._first_lost_ns, self.correction = None, np.eye(4)
        inverse_depth, world_scale = local_map.typical_inverse_depth, self.trajectory.scale
        estimate = add_axial_uncertainty(
            self._build_estimate(view), track.ray_correction, world_scale / inverse_depth
        )
        if self._is_metric:
            return estimate
        return self._initial_bias.widen_covariances(estimate, track, inverse_depth, world_scale)

    def _get_scale(self) -> ScaleEstimate | None:
        """Return the current segment's scale, if a sensor has made it known."""
        if not self._is_monocular:
            return ScaleEstimate(1.0, 0.0)
        return self._scale_estimator.scale or self.inertial.scale

    def _select_prediction(self) -> _PosePrediction | None:
        if (prediction := self.inertial.prediction) is not None:
            pose = prediction.state.map_from_camera
            covariance = rotate_covariance(pose[:3, :3].T, prediction.pose_covariance)
            return _PosePrediction(pose, covariance, "the IMU")
        wheels = self._wheels.predict_pose(self._tracked_pose, self.trajectory.scale)
        return _PosePrediction(*wheels, "wheel odometry") if wheels and self._is_metric else None

    def _can_bridge(self, view: View, extension_s: float) -> bool:
        assert self._first_lost_ns is not None
        lost_s = (view.stamp_ns - self._first_lost_ns) / 1e9
        return self._prediction is not None and lost_s <= self._max_lost_s + extension_s

    def _anchor_segment(self, pose: Floats, view: View, scale: ScaleEstimate | None) -> None:
        """Make `pose` in the current segment the last reported one; a reset without `scale`."""
        self.trajectory.start_segment(pose, self._image_from_optical, view.stamp_ns, scale)
        self.inertial.stop_dead_reckoning()
        self._wheels.mark_tracked()
        self.is_anchored, self.is_handing_over = True, False
        self._first_lost_ns, self.correction = None, np.eye(4)

    def _build_estimate(self, view: View) -> PoseEstimate:
        """Return the last pose of the trajectory, without landmarks."""
        trajectory = self.trajectory
        estimate = PoseEstimate(
            view,
            trajectory.pose,
            trajectory.covariance,
            self._is_metric,
            trajectory.increment,
            trajectory.reset_count,
            0,
            np.zeros((0, 3), np.float32),
            scale=trajectory.continuous_scale,
        )
        return self.inertial.annotate_estimate(estimate, trajectory.world_from_segment)
