"""The odometry's state machine: initialisation, tracking, keyframe mapping and resets."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import numpy as np

from corr_ros.core.estimates import PoseEstimate
from corr_ros.core.jit import compile_kernel
from corr_ros.core.measurements import ImuData
from corr_ros.core.types import Failure, Frame, Matches, Sensor, View
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.matching.stacked_pyramid import StackedPyramid
from corr_ros.odometry.checks.camera_mask import CameraMask
from corr_ros.odometry.checks.fixed_pattern import FIXED_PATTERN_MESSAGE, FixedPatternDetector
from corr_ros.odometry.checks.stereo_check import SWAPPED_VIEWS_MESSAGE, StereoMonitor
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.fusion.pose_reporter import PoseReporter
from corr_ros.odometry.keyframe_policy import is_camera_stationary
from corr_ros.odometry.local_map import LocalMap, WorkingCamera
from corr_ros.odometry.mapper import LocalMapper
from corr_ros.odometry.motion_model import ConstantVelocityModel
from corr_ros.odometry.recovery import RecoveryStages
from corr_ros.odometry.segment import TrackingSegment
from corr_ros.odometry.self_calibration import SelfCalibration
from corr_ros.odometry.sensors import select_sensor_data
from corr_ros.odometry.tracker import TrackingResult

_MAX_FAILURE_COUNT = 3  # textured frames that must fail before the map is abandoned
_PLAUSIBLE_DEPTH_FRACTION = 0.3  # of a stereo pair's corners; false matches yield fewer
_MAX_STATIONARY_FRACTION = 0.5  # of the inliers; more may lie on a fixed pattern
_MAX_PATTERN_FRACTION = 0.25  # the same, once a pattern has been detected
_MAX_BRIDGED_RELOCALISATION_S = 1.0  # a new map is then more accurate than further bridging
NO_TRANSLATION_MESSAGE = (
    "a monocular camera that is stationary or only rotates cannot observe its translation"
)


class KeyframeObserver(Protocol):
    """Reads keyframes from the local map, for SLAM. It is never called during an adjustment."""

    def start_segment(self, local_map: LocalMap, frame: Frame) -> None:
        """Note that `frame` is the first keyframe of `local_map`."""

    def register_keyframe(self, frame: Frame, pose: Floats) -> None:
        """Note `frame`, which was tracked at `pose`, if it has become the newest keyframe."""

    def record_keyframes(self, skip_count: int) -> None:
        """Note that all keyframes are final, except the newest `skip_count`."""


class VisualOdometry:
    """Estimates the poses of frames in chronological order.

    A keyframe is mapped in another thread after its pose has been returned. The next frame waits
    for that thread, so that results do not depend on timing.
    """

    def __init__(self, config: OdometryConfig, sensor: Sensor, stages: RecoveryStages) -> None:
        self.config, self.sensor, self._stages = config, sensor, stages
        self._reporter = PoseReporter(config, sensor)
        self._pattern_detector, self._stereo_monitor = FixedPatternDetector(), StereoMonitor()
        self.observer: KeyframeObserver | None = None
        self._working_camera: WorkingCamera | None = None
        self._segment: TrackingSegment | None = None
        self.typical_inverse_depth = 1.0  # of the last map, which the next one starts with
        self._last_complete_frame_ns = 0
        self._mapping_executor = ThreadPoolExecutor(1, thread_name_prefix="corr_ros_mapper")
        self._mapping_future: Future[Floats] | None = None
        self._previous_observations: tuple[View, Array, Array] | None = None
        self._calibration: SelfCalibration | None = None
        self._mask: CameraMask | None = None
        self.matches: Matches | None = None  # the landmarks of the last two poses

    def close(self) -> None:
        self._mapping_executor.shutdown()

    def queue_imu_samples(self, imu: ImuData | None) -> None:
        """Accept the samples of a frame that will not be processed."""
        self._reporter.inertial.queue_samples(imu)

    def restart(self) -> None:
        """Discard the map and the inertial state, after a change of the camera or of its clock."""
        self.discard_map()
        self._reporter.inertial.reset()

    def discard_map(self, is_bridged: bool = False) -> None:
        """Discard the local map. Unless the last pose `is_bridged`, the next one is a reset."""
        self.flush_keyframes()
        self._reporter.discard_map(is_bridged)
        if self._segment is not None:
            self.typical_inverse_depth = self._segment.local_map.typical_inverse_depth
        self._segment = self._previous_observations = None

    @property
    def world_from_segment(self) -> Floats:
        """(4, 4) similarity from the current local map to the world of the reported poses."""
        return self._reporter.trajectory.world_from_segment_similarity

    @property
    def is_anchored(self) -> bool:
        """Whether `world_from_segment` is of the current local map, and not of a discarded one."""
        return self._reporter.is_anchored

    def flush_keyframes(self) -> None:
        """Wait for the mapping thread, and give `observer` the sliding window's keyframes too."""
        self._finish_mapping()
        self._record_keyframes(0)

    def process_frame(self, frame: Frame) -> PoseEstimate | Failure:
        """Return the pose of `frame`, or a `Failure` with the reason that there is none."""
        view, self.matches = frame.view, None
        if view.camera is None:
            return Failure(view.camera_fault or "the camera has no calibration", view.stamp_ns)
        if self._working_camera is None or not self._working_camera.is_valid_for(view):
            self.restart()
            self._working_camera, self._calibration = (
                WorkingCamera.from_frame(frame, self.config.max_side_px),
                None,
            )
            self._mask = CameraMask(self._working_camera.size)
            self._pattern_detector, self._stereo_monitor = FixedPatternDetector(), StereoMonitor()
        self._reporter.add_frame(frame)
        frame = select_sensor_data(frame, self.sensor)
        if not frame.rig_fault:
            self._last_complete_frame_ns = view.stamp_ns
        elif (
            self._segment is None
            or view.stamp_ns - self._last_complete_frame_ns > self.config.max_lost_s * 1e9
        ):
            self._predict_pose(view)
            return Failure(frame.rig_fault, view.stamp_ns)
        pyramid = self._working_camera.build_pyramid(frame.image)
        self._pattern_detector.add_frame(pyramid, view.stamp_ns, self._reporter.trajectory.pose)
        prior_pose = self._predict_pose(view)
        if self._is_locked_to_pattern():
            return self._abandon_map(FIXED_PATTERN_MESSAGE, view)
        if self._segment is None:
            return self._start_tracking(frame, pyramid, self._working_camera)
        if error_message := self._stereo_monitor.error_message or self._segment.error_message:
            return self._abandon_map(error_message, view)
        track = self._segment.track_frame(frame, pyramid, prior_pose)
        if isinstance(track, TrackingResult):
            if track.stationary_fraction > _MAX_STATIONARY_FRACTION:
                self._pattern_detector.detect_pattern(pyramid)
            has_pattern = self._pattern_detector.reference_pose is not None
            if has_pattern and track.stationary_fraction > _MAX_PATTERN_FRACTION:
                return self._abandon_map(FIXED_PATTERN_MESSAGE, view)
            return self._accept_track(self._segment, frame, pyramid, track)
        estimate = self._reporter.bridge_frame(view, track)
        if self._is_unrecoverable(self._segment, view, estimate is not None):
            self.discard_map(estimate is not None)
            if not frame.rig_fault:
                self._initialise_segment(frame, pyramid, self._working_camera)
        return estimate or Failure(f"lost: {track}", view.stamp_ns)

    def _predict_pose(self, view: View) -> Floats | None:
        self._finish_mapping()
        return self._reporter.predict_pose(view, self._segment)

    def _is_unrecoverable(self, segment: TrackingSegment, view: View, is_bridged: bool) -> bool:
        """Return whether to discard `segment`, in which `view` could not be tracked."""
        if segment.error_message or (segment.failure_count and not self._reporter.is_anchored):
            return True
        timeout_s = self.config.max_lost_s
        if is_bridged:  # the handover must start while poses are still being predicted
            timeout_s = min(timeout_s / 2, _MAX_BRIDGED_RELOCALISATION_S)
        has_timed_out = view.stamp_ns - segment.motion_model.stamp_ns > timeout_s * 1e9
        return has_timed_out and segment.failure_count >= _MAX_FAILURE_COUNT

    def _abandon_map(self, reason: str, view: View) -> PoseEstimate | Failure:
        estimate = (
            self._reporter.bridge_frame(view, reason) if self._reporter.is_handing_over else None
        )
        self.discard_map(estimate is not None)
        return estimate or Failure(f"lost: {reason}", view.stamp_ns)

    def _is_locked_to_pattern(self) -> bool:
        """Return whether the scene has moved behind a fixed pattern while the pose has not."""
        if self._pattern_detector.reference_pose is None:
            return False
        depth_source = self if self._segment is None else self._segment.local_map
        relative_pose = (
            invert_pose(self._pattern_detector.reference_pose) @ self._reporter.trajectory.pose
        )
        return is_camera_stationary(relative_pose, depth_source.typical_inverse_depth)

    def _initialise_segment(
        self, frame: Frame, pyramid: StackedPyramid, working_camera: WorkingCamera
    ) -> str:
        """Start a segment at `frame`. Return an error message, which is empty on success."""
        if self._calibration is None:
            right_from_left = frame.right_from_left
            baseline_m = (
                None if right_from_left is None else float(np.linalg.norm(right_from_left[:3, 3]))
            )
            self._calibration = SelfCalibration(
                self.config,
                working_camera.projection_table,
                working_camera.focal_px,
                baseline_m,
                self.sensor == "mono",
            )
        segment = self._build_segment(frame, pyramid, working_camera, self._stereo_monitor)
        error_message = segment.initialise_map(frame)
        if self._has_swapped_views(frame, working_camera, segment.depth_fraction):
            return SWAPPED_VIEWS_MESSAGE
        self._segment = None if error_message else segment
        if self.observer is not None and not error_message:
            self.observer.start_segment(segment.local_map, frame)
        return error_message

    def _has_swapped_views(
        self, frame: Frame, working_camera: WorkingCamera, depth_fraction: float
    ) -> bool:
        """Return whether swapping the images matches far more than `depth_fraction` of corners."""
        right = frame.right
        if right is None or right.view.size != frame.view.size:
            return False
        if depth_fraction > _PLAUSIBLE_DEPTH_FRACTION:
            return False
        swapped_frame = replace(frame, image=right.image, right=replace(right, image=frame.image))
        segment = self._build_segment(
            swapped_frame,
            working_camera.build_pyramid(right.image),
            working_camera,
            StereoMonitor(),
        )
        return (
            not segment.initialise_map(swapped_frame)
            and segment.depth_fraction > 2 * depth_fraction
        )

    def _build_segment(
        self,
        frame: Frame,
        pyramid: StackedPyramid,
        working_camera: WorkingCamera,
        stereo_monitor: StereoMonitor,
    ) -> TrackingSegment:
        assert self._calibration is not None and self._mask is not None
        local_map = LocalMap(self.config, working_camera, self._calibration, self._mask, pyramid)
        local_map.typical_inverse_depth = self.typical_inverse_depth
        motion_model = ConstantVelocityModel(np.eye(4), frame.view.stamp_ns, pyramid)
        return TrackingSegment(
            self.config,
            self._stages,
            LocalMapper(self.config, local_map, stereo_monitor),
            motion_model,
        )

    def _start_tracking(
        self, frame: Frame, pyramid: StackedPyramid, working_camera: WorkingCamera
    ) -> PoseEstimate | Failure:
        error_message = self._initialise_segment(frame, pyramid, working_camera)
        if self._segment is None:
            estimate = self._reporter.bridge_frame(frame.view, error_message)
            return estimate or Failure(error_message, frame.view.stamp_ns)
        estimate = self._reporter.report_first_keyframe(frame.view)
        indices = self._segment.local_map.find_observed_landmarks(
            self._segment.local_map.active_slots
        )
        hosted_landmarks = self._segment.local_map.landmarks.take(indices)
        rays = np.stack([hosted_landmarks["measured_x"], hosted_landmarks["measured_y"]], axis=1)
        self._update_matches(frame.view, indices, working_camera.camera.distort(rays))
        return self._add_landmarks(estimate, self._segment, indices, "", is_keyframe=True)

    def _accept_track(
        self, segment: TrackingSegment, frame: Frame, pyramid: StackedPyramid, track: TrackingResult
    ) -> PoseEstimate:
        view, local_map = frame.view, segment.local_map
        estimate = self._reporter.report_track(segment, view, track)
        segment.accept_track(track, view.stamp_ns, pyramid)
        indices = track.landmark_indices[track.is_inlier]
        self._update_matches(
            view, indices, local_map.working_camera.to_original_pixels(track.inlier_xy)
        )
        is_imu_fused = self._reporter.inertial.prediction is not None
        is_keyframe = not frame.rig_fault and segment.keyframe_policy.should_add_keyframe(
            track, is_imu_fused
        )
        estimate = self._add_landmarks(estimate, segment, indices, frame.rig_fault, is_keyframe)
        if self.observer is not None:  # a monocular initialisation adds a keyframe too
            self.observer.register_keyframe(frame, track.pose)
        if estimate.is_keyframe:
            self._reporter.trajectory.accumulate_keyframe_error()
        if is_keyframe:
            self._mapping_future = self._mapping_executor.submit(
                self._add_keyframe, segment, frame, track
            )
        else:
            self._reporter.inertial.add_track(segment, view.stamp_ns, track, is_keyframe=False)
        return estimate

    def _add_keyframe(
        self, segment: TrackingSegment, frame: Frame, track: TrackingResult
    ) -> Floats:
        """Add `track` as a keyframe. Return its (4, 4) step in bundle adjustment."""
        inertial = self._reporter.inertial
        inertial.add_track(segment, frame.view.stamp_ns, track, is_keyframe=True)
        segment.mapper.pose_factor = None if inertial.estimator is None else inertial
        correction = segment.add_keyframe(frame, track)
        segment.mapper.pose_factor = None
        if self.observer is not None:
            self.observer.register_keyframe(frame, track.pose)
            self._record_keyframes(self.config.window - 1)
        return correction

    def _record_keyframes(self, skip_count: int) -> None:
        segment = self._segment
        if self.observer and segment and self._reporter.is_anchored and segment.mapper.has_depths:
            self.observer.record_keyframes(skip_count)

    def _finish_mapping(self) -> None:
        mapping_future, self._mapping_future = self._mapping_future, None
        if mapping_future is not None:
            self._reporter.correction = mapping_future.result()

    def _update_matches(self, view: View, indices: Array, xy: Array) -> None:
        previous, self._previous_observations = self._previous_observations, (view, indices, xy)
        if previous is not None:
            previous_view, previous_indices, previous_xy = previous
            previous_rows, rows = _find_common_rows(previous_indices, indices)
            xy_a, xy_b = previous_xy.take(previous_rows, axis=0), xy.take(rows, axis=0)
            self.matches = Matches.from_points(previous_view, view, xy_a, xy_b)

    def _add_landmarks(
        self,
        estimate: PoseEstimate,
        segment: TrackingSegment,
        indices: Array,
        rig_fault: str,
        is_keyframe: bool,
    ) -> PoseEstimate:
        """Return `estimate` with the inlier landmarks `indices`, unless it is only predicted."""
        if estimate.is_bridged:
            return estimate
        landmarks = segment.local_map.compute_finite_points(indices, self.world_from_segment)
        is_translation_unobservable = (
            self.sensor == "mono" and len(landmarks) < self.config.min_inliers
        )
        warning = NO_TRANSLATION_MESSAGE if is_translation_unobservable else rig_fault
        if self._pattern_detector.reference_pose is not None:
            warning = FIXED_PATTERN_MESSAGE
        return replace(
            estimate,
            inliers=len(indices),
            landmarks=landmarks,
            is_keyframe=is_keyframe,
            is_recovered=segment.is_recovered,
            warning=warning,
        )


@compile_kernel
def _find_common_rows(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rows in `a` and in `b` of the non-negative values that both contain."""
    largest = 0
    for value in a:
        largest = max(largest, value)
    row_in_a, rows, count = np.full(largest + 1, -1, np.int32), np.empty((2, len(b)), np.int64), 0
    for row in range(len(a)):
        row_in_a[a[row]] = row
    for row in range(len(b)):
        if b[row] <= largest and row_in_a[b[row]] >= 0:
            rows[0, count], rows[1, count], count = row_in_a[b[row]], row, count + 1
    return rows[0, :count], rows[1, :count]
