"""Tracking in one local map, from its first keyframe until it is abandoned."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from corr_ros.core.types import Failure, Frame, Motion
from corr_ros.frontend.corners import detect_new_corners
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.matching.stacked_pyramid import StackedPyramid
from corr_ros.odometry.checks.aliasing import AliasingResolver
from corr_ros.odometry.checks.body_check import reject_camera_fixed_track
from corr_ros.odometry.checks.divergence import check_divergence
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.keyframe_policy import KeyframePolicy
from corr_ros.odometry.landmark_scores import update_landmark_scores
from corr_ros.odometry.mapper import LocalMapper
from corr_ros.odometry.motion_model import (
    UNKNOWN_ANGULAR_VELOCITY,
    ConstantVelocityModel,
    interpolate_angular_velocity,
)
from corr_ros.odometry.planes import PlaneNormalEstimator, track_dominant_plane
from corr_ros.odometry.recovery import (
    RecoveryStages,
    WideBaselineMatcher,
    compute_median_inverse_depth,
)
from corr_ros.odometry.tracker import LandmarkTracker, TrackingResult

_MIN_PREDICTED_SUPPORT = 0.35  # of a pose initialised by the motion model
_MIN_MATCHED_SUPPORT = 0.15  # of a pose initialised by feature matches
_MAX_PURE_ROTATION_NOISE_PX = 0.5  # a larger residual indicates parallax
_MAX_REFERENCE_SHIFT_FRACTION = 0.4  # of the shorter image dimension, between the first two views
_MAX_NEGLIGIBLE_BASELINE = 0.035  # relative to a plane's distance: biases a rotation by 2 degrees
_AMBIGUOUS_PLANE_MESSAGE = (
    "the monocular view of a plane allows two poses; more translation is needed to select one"
)
_ALIASED_MESSAGE = (
    "a repeated texture allows several poses, and the motion was too sudden to select one"
)
_BLANK_IMAGE_MESSAGE = "the image is blank, or has too little texture"
_OUT_OF_VIEW_MESSAGE = "too little of the map is in view"


class TrackingSegment:
    def __init__(
        self,
        config: OdometryConfig,
        stages: RecoveryStages,
        mapper: LocalMapper,
        motion_model: ConstantVelocityModel,
    ) -> None:
        self.config, self.stages, self.local_map, self.motion_model = (
            config,
            stages,
            mapper.local_map,
            motion_model,
        )
        self.mapper = mapper
        self.keyframe_policy = KeyframePolicy(config, self.local_map)
        self.failure_count = 0
        self.is_recovered = False
        self.error_message = ""  # why no later frame can be tracked reliably in this map
        self._aliasing_resolver = AliasingResolver()
        self._normal_estimator = PlaneNormalEstimator()
        self._was_prior_accurate = False  # at the previous frame
        self._last_keyframe_slot: int | None = None  # until another frame has been tracked

    def initialise_map(self, frame: Frame) -> str:
        """Make `frame` the first keyframe. Return an error message, which is empty on success."""
        self.add_keyframe(frame, None)
        hosted_landmarks = self.local_map.landmarks[
            self.local_map.find_observed_landmarks(self.local_map.active_slots)
        ]
        if len(hosted_landmarks) < self.config.min_inliers:
            return _BLANK_IMAGE_MESSAGE
        if error_message := self.mapper.stereo_monitor.error_message:
            return error_message
        self.mapper.has_depths = frame.depth_m is not None or frame.right is not None
        known_depth_count = np.count_nonzero(self.local_map.has_known_depth(hosted_landmarks))
        required_count = max(self.config.min_inliers, len(hosted_landmarks) // 10)
        if self.mapper.has_depths and known_depth_count < required_count:
            cause = "depth in range" if frame.right is None else "a match in the right image"
            return (
                f"only {known_depth_count} of {len(hosted_landmarks)} corners have {cause}; "
                f"{required_count} needed"
            )
        return ""

    @property
    def depth_fraction(self) -> float:
        """The fraction of the map's landmarks whose depth is known."""
        has_depth = self.local_map.has_known_depth(
            self.local_map.landmarks[
                self.local_map.find_observed_landmarks(self.local_map.active_slots)
            ]
        )
        return np.count_nonzero(has_depth) / max(len(has_depth), 1)

    def accept_track(self, track: TrackingResult, stamp_ns: int, pyramid: StackedPyramid) -> None:
        """Update the landmark scores and the motion model with `track`, the result
        at `stamp_ns`.
        """
        local_map, results = self.local_map, (track.is_inlier, track.inverse_depths)
        update_landmark_scores(
            local_map.landmarks, track.landmark_indices, *results, local_map.frame_number
        )
        local_map.latest_noise_px = track.noise_px
        self.motion_model.update_state(track.pose, stamp_ns, pyramid)
        if self._last_keyframe_slot in self.local_map.keyframes:
            keyframe = self.local_map.keyframes[self._last_keyframe_slot]
            keyframe.angular_velocity = interpolate_angular_velocity(
                keyframe.angular_velocity, track.angular_velocity
            )
        self._last_keyframe_slot = None

    def add_keyframe(self, frame: Frame, track: TrackingResult | None) -> Floats:
        """Make the last accepted `frame` a keyframe. Return its (4, 4) bundle adjustment step."""
        motion_model, angular_velocity = (
            self.motion_model,
            UNKNOWN_ANGULAR_VELOCITY if track is None else track.angular_velocity,
        )
        self._last_keyframe_slot = self.mapper.add_keyframe(
            frame, motion_model.pyramid, motion_model.pose, angular_velocity, track
        )
        is_mono = frame.depth_m is None and frame.right is None
        if is_mono and self.mapper.has_depths and track is not None:
            self.error_message = check_divergence(
                self.local_map, track, self._normal_estimator, self.stages.estimate_pose
            )
        previous_pose, motion_model.pose = (
            motion_model.pose,
            self.local_map.poses[self._last_keyframe_slot].copy(),
        )
        return np.asarray(invert_pose(previous_pose) @ motion_model.pose)

    def track_frame(
        self, frame: Frame, pyramid: StackedPyramid, prior_pose: Floats | None
    ) -> TrackingResult | str:
        """Return the tracking result of `frame` in the local map, or an error message.

        `prior_pose` (4, 4) is the prediction of the IMU or the wheels, if there is one.
        """
        self.local_map.frame_number += 1
        self.is_recovered = False
        predict_angular_velocity = partial(
            self.motion_model.predict_angular_velocity, stamp_ns=frame.view.stamp_ns
        )
        is_rotation_only = not self.mapper.has_depths
        tracker = LandmarkTracker(
            self.config,
            self.local_map,
            pyramid,
            frame.depth_m,
            predict_angular_velocity,
            is_rotation_only,
        )
        wide_baseline_matcher = WideBaselineMatcher(self.stages, self.local_map, pyramid)
        predicted_poses = [self.motion_model.predict_pose(frame.view.stamp_ns)]
        if prior_pose is not None and not is_rotation_only:
            predicted_poses.insert(0, prior_pose)
        predicted_pose = predicted_poses[0]

        def predict_pose() -> TrackingResult | None:
            return _select_best_track(
                tracker,
                self._generate_pose_hypotheses(predicted_poses, pyramid),
                None,
                _MIN_PREDICTED_SUPPORT,
            )

        def recover_pose(best_track: TrackingResult | None) -> TrackingResult | None:
            if is_rotation_only or (best_track is not None and best_track.is_confident):
                return best_track
            initial_poses = wide_baseline_matcher.generate_pose_hypotheses(
                predicted_pose, self.failure_count
            )
            recovered_track = _select_best_track(
                tracker, initial_poses, best_track, _MIN_MATCHED_SUPPORT, should_accept_first=True
            )
            self.is_recovered = recovered_track is not best_track
            return recovered_track

        best_track, has_prior = None, predicted_pose is prior_pose
        if has_prior and self._was_prior_accurate:
            best_track = tracker.track_accurate_prediction(predicted_pose)
        if best_track is None:
            best_track = predict_pose()
            self._was_prior_accurate = has_prior and tracker.confirms_pose(
                best_track, predicted_pose
            )
        if best_track is None and not self._has_texture(pyramid):
            return _BLANK_IMAGE_MESSAGE
        best_track = recover_pose(best_track)
        if best_track is not None:
            was_recovered = self.is_recovered
            checked_track = reject_camera_fixed_track(
                self.local_map, best_track, lambda: recover_pose(predict_pose())
            )
            if isinstance(checked_track, str):
                return self._invalidate_map(checked_track)
            self.is_recovered = was_recovered if checked_track is best_track else self.is_recovered
            best_track = checked_track
        if is_rotation_only:
            is_pure_rotation = (
                best_track is not None
                and best_track.is_confident
                and best_track.noise_px < _MAX_PURE_ROTATION_NOISE_PX
            )
            if (
                best_track is not None
                and is_pure_rotation
                and not self.keyframe_policy.should_add_keyframe(best_track)
            ):
                return best_track
            return self._initialise_monocular_depths(
                frame, tracker, wide_baseline_matcher, best_track
            )
        self.failure_count = self.failure_count + 1 if best_track is None else 0
        if best_track is None:
            return _OUT_OF_VIEW_MESSAGE
        return self._aliasing_resolver.resolve_period(
            tracker, best_track, predicted_pose
        ) or self._invalidate_map(_ALIASED_MESSAGE)

    def _invalidate_map(self, reason: str) -> str:
        self.error_message = reason
        return reason

    def _has_texture(self, pyramid: StackedPyramid) -> bool:
        corners = detect_new_corners(pyramid, self.local_map.cell_px)
        return len(corners) >= self.config.min_inliers

    def _generate_pose_hypotheses(
        self, predicted_poses: list[Floats], pyramid: StackedPyramid
    ) -> Iterator[Floats]:
        yield from predicted_poses
        yield self.motion_model.predict_pose_from_image_shift(
            pyramid, self.local_map.working_camera.focal_px
        )

    def _initialise_monocular_depths(
        self,
        frame: Frame,
        tracker: LandmarkTracker,
        wide_baseline_matcher: WideBaselineMatcher,
        rotation_track: TrackingResult | None,
    ) -> TrackingResult | str:
        """Initialise monocular depths from a two-view pose between a keyframe and `frame`."""
        local_map, slot = self.local_map, self._select_reference_keyframe(rotation_track)
        for detector_index in range(len(self.stages.detectors)):
            matches = wide_baseline_matcher.match_keyframe(slot, detector_index)
            if (pose := self.stages.estimate_pose(matches, None)) or rotation_track is not None:
                break
        failure_count, self.failure_count = self.failure_count, 0
        if not isinstance(pose, Failure) and pose.motion not in (Motion.GENERAL, Motion.PLANAR):
            keyframe_from_camera = make_pose(pose.b_from_a[:3, :3].T)
            return (
                rotation_track
                or tracker(local_map.poses[slot] @ keyframe_from_camera)
                or _OUT_OF_VIEW_MESSAGE
            )
        if (
            plane := track_dominant_plane(local_map, slot, tracker.pyramid, matches, pose)
        ) is not None:
            solution = self._normal_estimator.estimate_pose(
                local_map.keyframes[slot], plane, self.motion_model.twist[3:]
            )
            if solution is None:
                is_rotation = plane.relative_baseline < _MAX_NEGLIGIBLE_BASELINE
                return (
                    rotation_track
                    if rotation_track is not None and is_rotation
                    else _AMBIGUOUS_PLANE_MESSAGE
                )
            keyframe_from_camera, plane_in_b = solution.scale_to_inverse_depth(
                local_map.typical_inverse_depth
            )
        elif isinstance(pose, Failure):
            self.failure_count = failure_count + 1
            return (
                rotation_track or f"monocular initialisation needs a two-view pose: {pose.reason}"
            )
        else:
            keyframe_from_camera, plane_in_b = invert_pose(pose.b_from_a), None
            inverse_depth = compute_median_inverse_depth(
                matches.select(pose.inliers), keyframe_from_camera
            )
            keyframe_from_camera[:3, 3] *= inverse_depth / local_map.typical_inverse_depth
        track = self.mapper.initialise_monocular_map(
            frame, tracker, slot, keyframe_from_camera, plane_in_b
        )
        return (
            track
            or "the two views of the monocular initialisation have too few landmarks in common"
        )

    def _select_reference_keyframe(self, rotation_track: TrackingResult | None) -> int:
        """Return the slot of the oldest keyframe that overlaps: it has the longest baseline."""
        local_map = self.local_map
        if rotation_track is None and self.failure_count:
            return local_map.active_slots[-1]
        cosines = local_map.poses[:, :3, 2] @ (rotation_track or self.motion_model).pose[:3, 2]
        min_cosine = np.cos(
            _MAX_REFERENCE_SHIFT_FRACTION
            * min(local_map.working_camera.size)
            / local_map.working_camera.focal_px
        )
        return next(
            (slot for slot in local_map.active_slots if cosines[slot] > min_cosine),
            local_map.active_slots[-1],
        )


def _select_best_track(
    tracker: LandmarkTracker,
    initial_poses: Iterator[Floats],
    best_track: TrackingResult | None,
    min_support: float,
    should_accept_first: bool = False,
) -> TrackingResult | None:
    """Track from `initial_poses` until a result is confident, or valid if `should_accept_first`."""
    for initial_pose in initial_poses:
        track = tracker(initial_pose)
        if track is not None and not track.is_confident:
            track = max(
                track,
                tracker.refine_track(track.pose, track.ray_correction) or track,
                key=lambda t: t.weighted_inlier_count,
            )
        if track is not None and track.support >= min_support:
            best_track = (
                track
                if best_track is None
                or track.weighted_inlier_count > best_track.weighted_inlier_count
                else best_track
            )
            if should_accept_first or best_track.is_confident:
                break
    return best_track
