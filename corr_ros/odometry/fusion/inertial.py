"""The odometry's side of inertial fusion: axes, the window's IMU factor and the reported state."""

from dataclasses import replace

import numpy as np

from corr_ros.core.estimates import InertialState, PoseEstimate, ScaleEstimate
from corr_ros.core.measurements import ImuCalibration, ImuData
from corr_ros.core.types import View
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import convert_rotation_to_vector, make_pose, make_skew_matrix
from corr_ros.inertial.estimator import InertialEstimator
from corr_ros.inertial.filter import Prediction
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.residuals import CAMERA_STATE_SIZE
from corr_ros.odometry.segment import TrackingSegment
from corr_ros.odometry.tracker import TrackingResult


class InertialCoupling:
    """Does nothing until a frame has IMU samples. Only `queue_samples` may run during mapping."""

    def __init__(self, config: OdometryConfig, is_map_metric: bool) -> None:
        self._config, self._is_map_metric = config, is_map_metric
        self._queue: list[ImuData] = []
        self._calibration: ImuCalibration | None = None
        self._image_from_optical = np.eye(4)
        self.estimator: InertialEstimator | None = None
        self.prediction: Prediction | None = None  # for the current frame

    @property
    def scale(self) -> ScaleEstimate | None:
        return None if self.estimator is None else self.estimator.scale

    def queue_samples(self, imu: ImuData | None) -> None:
        if imu is not None and self._config.use_imu:
            self._queue.append(imu)

    def reset(self) -> None:
        """Discard the estimator, after a change of the camera or of its clock."""
        self.estimator = self.prediction = None

    def start_map(self, should_dead_reckon: bool) -> None:
        """With `should_dead_reckon`, predictions continue in the previous map until stopped."""
        if not should_dead_reckon:
            self.prediction = None
        if self.estimator is not None:
            self.estimator.start_map(should_dead_reckon)

    def stop_dead_reckoning(self) -> None:
        self.prediction = None
        if self.estimator is not None:
            self.estimator.stop_dead_reckoning()

    def predict_state(self, view: View, is_in_previous_map: bool) -> None:
        """Consume the queue, and set `prediction` for `view`."""
        queue, self._queue = self._queue, []
        if queue and not (self.estimator and self._has_calibration(queue[-1].calibration)):
            self._start_estimator(queue[-1].calibration, view)
        if self.estimator is None:
            return
        self.estimator.add_samples(queue, view.stamp_ns)
        is_available = self.estimator.is_dead_reckoning == is_in_previous_map
        self.prediction = self.estimator.predict_pose(view.stamp_ns) if is_available else None

    def add_track(
        self, segment: TrackingSegment, stamp_ns: int, track: TrackingResult, is_keyframe: bool
    ) -> None:
        if self.estimator is None:
            return
        self.estimator.add_pose(
            stamp_ns,
            track.pose,
            track.covariance,
            segment.local_map.typical_inverse_depth,
            segment.mapper.has_depths,
            is_keyframe,
        )
        self.estimator.check_alignment(stamp_ns)

    def add_to_prior(self, prior: Floats, poses: Floats) -> None:
        """Add the IMU's cost on the free keyframes' `poses` (K, 4, 4) to the adjustment's `prior`.

        The adjustment's steps are about the last pose, and in its axes.
        """
        assert self.estimator is not None
        if (factor := self.estimator.linearise_factor(len(poses))) is None:
            return
        information, gradient = factor
        count, rotation = len(gradient) // 6, poses[-1, :3, :3]
        jacobian = np.zeros((len(gradient), len(prior)))
        for i, index in enumerate(range(len(poses) - count, len(poses))):
            block = jacobian[6 * i : 6 * i + 6, CAMERA_STATE_SIZE * index :]
            block[:3, :3] = block[3:, 3:6] = rotation
            block[:3, 3:6] = make_skew_matrix(poses[-1, :3, 3] - poses[index, :3, 3]) @ rotation
        prior += jacobian.T @ np.column_stack([information @ jacobian, gradient])

    def apply_adjustment(self, before: Floats, after: Floats) -> None:
        """Follow the adjustment of the free keyframes from the poses `before` to `after`."""
        assert self.estimator is not None
        rotations = after[:, :3, :3] @ before[:, :3, :3].transpose(0, 2, 1)
        rotation_vectors = [convert_rotation_to_vector(rotation) for rotation in rotations]
        self.estimator.apply_steps(np.hstack([(after - before)[:, :3, 3], rotation_vectors]))

    def annotate_estimate(self, estimate: PoseEstimate, world_from_segment: Floats) -> PoseEstimate:
        """Return `estimate` with the IMU's fault, or with gravity and the inertial state."""
        if self.estimator is None or self._calibration is None:
            return estimate
        if self.prediction is None:
            return replace(estimate, imu_fault=self.estimator.error_message)
        state, rotation = self.prediction.state, world_from_segment[:3, :3]
        calibration = replace(
            self._calibration,
            imu_from_camera=state.imu_from_camera @ self._image_from_optical,
            time_offset_ns=self._calibration.time_offset_ns + round(1e9 * state.time_offset_s),
        )
        gravity_m_s2 = rotation @ state.gravity_m_s2
        inertial_state = InertialState(
            estimate.view.stamp_ns,
            estimate.world_from_camera,
            rotation @ state.velocity / state.units_per_m,
            gravity_m_s2,
            state.biases[:3],
            state.biases[3:],
            calibration,
        )
        gravity = gravity_m_s2 / np.linalg.norm(gravity_m_s2)
        return replace(estimate, gravity=gravity, inertial_state=inertial_state)

    def _has_calibration(self, calibration: ImuCalibration) -> bool:
        current = self._calibration
        return current is calibration or (
            current is not None
            and current.time_offset_ns == calibration.time_offset_ns
            and np.abs(current.imu_from_camera - calibration.imu_from_camera).max() < 1e-6
        )

    def _start_estimator(self, calibration: ImuCalibration, view: View) -> None:
        assert view.camera is not None
        self._calibration = calibration
        self._image_from_optical = make_pose(view.camera.image_from_optical)
        imu_from_image = calibration.imu_from_camera @ self._image_from_optical.T
        self.estimator = InertialEstimator(
            replace(calibration, imu_from_camera=imu_from_image),
            view.stamp_ns,
            self._config.window,
            self._is_map_metric,
        )
