"""Positions at camera rate: a tracker propagates the pose, and map fixes correct it."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from corr_ros.core.estimates import Location, Position
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.core.stamps import StampAction, StampFilter
from corr_ros.core.types import Failure, Frame, View
from corr_ros.errors import CalibrationError, InputError
from corr_ros.geometry.arrays import Array
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import make_pose
from corr_ros.localisation.config import LocaliserConfig
from corr_ros.localisation.exhaustive_search import SearchRegion
from corr_ros.localisation.frozen_image import FROZEN_IMAGE_REASON, FrozenImageDetector
from corr_ros.localisation.homography_tracker import HomographyTracker, ImageMatchFunction
from corr_ros.localisation.hypotheses import PoseHypotheses, PoseTrack
from corr_ros.localisation.map_matcher import MapMatcher, compute_search_region
from corr_ros.localisation.navigation.config import NavigationConfig
from corr_ros.localisation.navigation.fusion import FusedState, NavigationFusion
from corr_ros.localisation.navigation.priors import SearchPriors
from corr_ros.localisation.pinhole import Undistorter
from corr_ros.localisation.pose_filter import FrameMotion, PoseWithCovariance
from corr_ros.localisation.position import compute_position, level_track_pose
from corr_ros.localisation.search_strategy import UNBOUNDED_REGION, compute_start_region, search_map
from corr_ros.localisation.verification import LocalisationQuery, MapFix

_PHOTO_INTERVAL_S = 4.0  # nominal; it only orders the search
_MAX_SEARCH_PAUSE_S = 1.0
_MIN_SIDE_PX = 96
_MAX_ASPECT_RATIO = 4
_NO_AUXILIARY_MEASUREMENTS = AuxiliaryMeasurements()
_MAX_FIX_RADIUS_RATIO = 2.0  # a position that is less accurate than its fix by more is not a fix
_MIN_CONFIRMED_AREA_COUNT = 2.0  # a track whose fixes cover so much is not on a duplicate area


@dataclass(eq=False)
class _SearchAttempt:
    """A search that started at a keyframe, and the motion since."""

    future: "Future[MapFix | Failure]"
    stamp_ns: int
    view: View
    camera: Camera
    query: LocalisationQuery
    hypotheses: PoseHypotheses
    region: SearchRegion
    motions: list[FrameMotion] | None = field(default_factory=list)  # None once tracking has failed
    is_newest: bool = True  # no frame has followed
    duration_s: float = 0.0  # of a finished live search


class MapLocaliser:
    """With `is_live`, the map is searched on another thread, so `step` never waits for it.

    Otherwise a `fix_interval_s` of zero selects photo mode: stamps do not constrain the distance
    between images, and each image has a map fix or no position.
    """

    def __init__(
        self,
        config: LocaliserConfig,
        matcher: MapMatcher,
        match_images: ImageMatchFunction,
        is_live: bool,
        navigation_config: NavigationConfig,
    ) -> None:
        self._navigation_config = navigation_config
        self.gate, self.geo_map = StampFilter(), matcher.geo_map
        self._config, self.matcher, self._match_images = config, matcher, match_images
        self._executor = ThreadPoolExecutor(1, "corr_ros_map") if is_live else None
        self._is_photo_mode = not (is_live or config.fix_interval_s)
        self._start_region = compute_start_region(config, self.geo_map)
        self._undistorter: Undistorter | None = None
        self._reset_count, self._has_reported_position = 0, False
        self.reset()

    def reset(self) -> None:
        """Discard the track, and restart from the `start` setting."""
        self._tracker: HomographyTracker | None = None
        self._hypotheses = PoseHypotheses()  # at the keyframe
        self._attempt: _SearchAttempt | None = None
        self._last_known_region: tuple[SearchRegion, int] | None = None
        self._next_attempt_ns: int | None = None
        self._unverified_motion_ns: int | None = (
            None  # wide-baseline motion not yet verified on the map
        )
        self._photo_count = 0
        self._failure_count, self._failure_reason = 0, "no fix yet"
        self._fusion, self._is_tracked = NavigationFusion(self._navigation_config), False
        self._is_dead_reckoning = False  # the last position came from `_fusion`
        self._frozen_images = FrozenImageDetector()
        self.priors = SearchPriors(self.geo_map, self._config)

    def add_odometry(self, stamp_ns: int, odom_from_base: Array) -> None:
        """Add a metric (4, 4) pose from any odometry, in order of time and at any rate.

        The base is the camera, unless `step` is given `aids.base_from_camera`.
        """
        if not self._is_photo_mode:
            self._fusion.odometry.buffer.add_pose(stamp_ns, odom_from_base)

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
        self.geo_map.close()

    def step(
        self, frame: Frame, aids: AuxiliaryMeasurements = _NO_AUXILIARY_MEASUREMENTS
    ) -> Location | None:
        """Return the location of `frame`, using the auxiliary measurements `aids`.

        Return None for a repeated or late stamp. Raise `CalibrationError` for an uncalibrated
        frame.
        """
        undistorter, stamp_ns = self._get_undistorter(frame), frame.view.stamp_ns
        camera = undistorter.camera
        if self._is_photo_mode:
            stamp_ns, self._photo_count = (
                round(self._photo_count * _PHOTO_INTERVAL_S * 1e9),
                self._photo_count + 1,
            )
        elif (stamp_action := self.gate(stamp_ns)) is StampAction.DROP:
            return None
        elif stamp_action is StampAction.RESTART:
            self.reset()
        self._last_known_region = self._last_known_region or (
            self._start_region or UNBOUNDED_REGION,
            stamp_ns,
        )
        if frame.imu is not None and self._navigation_config.use_imu and not self._is_photo_mode:
            self._fusion.imu.add_samples(frame.imu, stamp_ns, camera.image_from_optical)
        aids, image = _convert_to_image_axes(aids, camera), undistorter(frame.image)
        is_frozen = not self._is_photo_mode and self._frozen_images.is_frozen(image, stamp_ns)
        query = LocalisationQuery(0 * image if is_frozen else image, undistorter.pinhole, aids)
        motion = self._track_frame(query, stamp_ns, needs_keyframe=self._is_attempt_due(stamp_ns))
        earlier_fix = None
        if self._attempt is not None:
            self._attempt.is_newest = False
            earlier_fix = self.poll_attempt()
        if motion is None and self._is_attempt_due(stamp_ns):
            self._start_attempt(frame.view, camera, query, stamp_ns, *self._last_known_region)
        outcome = None
        if self._attempt is not None and self._attempt.future.done():
            outcome = self._finish_attempt(self._attempt)
        hypotheses = (
            self._hypotheses
            if motion is None
            else self._hypotheses.propagate_poses(query.pinhole, motion, self.geo_map.ground)
        )
        tracked, reason = None, self._failure_reason
        if hypotheses.primary and self._unverified_motion_ns is not None:
            reason = "the camera has moved far, and the map is yet to confirm its position"
        elif hypotheses.primary and not hypotheses.is_ambiguous:
            self._last_known_region = (
                compute_search_region(hypotheses.primary.pose_estimate),
                stamp_ns,
            )
            if outcome or not self._is_photo_mode:
                tracked = level_track_pose(hypotheses.primary, query, self._config)
        position = (
            None
            if hypotheses.is_ambiguous
            else self._fuse_position(query, camera, stamp_ns, tracked)
        )
        if is_frozen:
            reason = FROZEN_IMAGE_REASON
        elif not (position or reason):
            reason = "the track is lost"
        method, has_ended = "", outcome is not None or earlier_fix is not None
        if outcome and outcome.position:
            if position and position.radius_m <= _MAX_FIX_RADIUS_RATIO * outcome.position.radius_m:
                method = outcome.method
            elif outcome.view is not frame.view:
                earlier_fix = outcome
        return Location(
            frame.view,
            position,
            method,
            reason,
            has_ended,
            self._reset_count,
            earlier_fix or None,
            "; ".join(filter(None, [self.priors.gnss_warning, *self._fusion.list_warnings()])),
        )

    def poll_attempt(self) -> Location | None:
        """Return the outcome of a finished live search, for the frame that was searched.

        Return None if there is none, or if the next `step` can propagate it to a newer frame. Call
        this between slow frames, so that a fix does not wait for the next one.
        """
        if (attempt := self._attempt) is None or not attempt.future.done():
            return None
        is_trackable = attempt.motions is not None and self._unverified_motion_ns is None
        return self._finish_attempt(attempt) if attempt.is_newest or not is_trackable else None

    def _fuse_position(
        self,
        query: LocalisationQuery,
        camera: Camera,
        stamp_ns: int,
        tracked: PoseWithCovariance | None,
    ) -> Position | None:
        """Return the position that includes dead reckoning if that is reliable; else `tracked`."""
        state = self._fusion.predict_state(query, stamp_ns, tracked)
        self._is_dead_reckoning = state is not None
        if state is None:
            return (
                None
                if tracked is None
                else compute_position(tracked, camera, self.geo_map, self._config)
            )
        if prior := self._convert_to_prior(state):
            self._last_known_region = compute_search_region(prior), stamp_ns
        return replace(
            compute_position(state.pose_estimate, camera, self.geo_map, self._config),
            velocity_m_s=state.velocity_m_s,
            velocity_std_m_s=state.velocity_std_m_s,
        )

    def _convert_to_prior(self, state: FusedState | None) -> PoseWithCovariance | None:
        """Return the pose of `state`, if the camera is clearly above the ground."""
        if state is None:
            return None
        prior = state.pose_estimate.with_ground(self.geo_map.ground)
        return prior if prior.height_m > 2 * math.sqrt(prior.covariance[2, 2]) else None

    def _is_attempt_due(self, stamp_ns: int) -> bool:
        return self._attempt is None and (
            self._next_attempt_ns is None or stamp_ns >= self._next_attempt_ns
        )

    def _get_undistorter(self, frame: Frame) -> Undistorter:
        camera, size = frame.view.camera, frame.view.size
        if camera is None:
            cause = frame.view.camera_fault or "no calibration was given"
            raise CalibrationError(f"a position needs the camera's calibration: {cause}")
        if min(size) < _MIN_SIDE_PX or max(size) > _MAX_ASPECT_RATIO * min(size):
            raise InputError(
                f"the image is {size[0]}x{size[1]}; a side needs {_MIN_SIDE_PX} pixels, and may "
                f"be at most {_MAX_ASPECT_RATIO} times the other"
            )
        if self._undistorter is None or not self._undistorter.is_valid_for(camera, size):
            self._undistorter, self._tracker = Undistorter(camera, size), None
        return self._undistorter

    def _track_frame(
        self, query: LocalisationQuery, stamp_ns: int, needs_keyframe: bool
    ) -> FrameMotion | None:
        """Return the motion from the keyframe; None if this frame has become the keyframe."""
        # Descriptor matching takes longer than a frame, so it runs only if its result is used.
        is_attempt_tracked = self._attempt is not None and self._attempt.motions is not None
        may_match = is_attempt_tracked or not self._hypotheses.is_empty
        may_match |= needs_keyframe and self._is_dead_reckoning
        motion = self._tracker.track_image(query.image, may_match) if self._tracker else None
        self._is_tracked = motion is not None
        self._fusion.odometry.record_frame(stamp_ns, self._is_tracked)
        self._tracker = tracker = self._tracker or HomographyTracker(
            query.image, self._match_images
        )
        if motion is not None and motion.is_wide_baseline:
            self._unverified_motion_ns, self._next_attempt_ns = stamp_ns, None
        elif motion is not None and not (needs_keyframe or tracker.is_keyframe_due):
            return motion
        tracker.set_keyframe()
        self._hypotheses = (
            PoseHypotheses()
            if motion is None
            else self._hypotheses.propagate_poses(query.pinhole, motion, self.geo_map.ground)
        )
        if self._attempt is not None and (motions := self._attempt.motions) is not None:
            self._attempt.motions = None if motion is None else [*motions, motion]
        return None

    def _start_attempt(
        self,
        view: View,
        camera: Camera,
        query: LocalisationQuery,
        stamp_ns: int,
        known_region: SearchRegion,
        known_ns: int,
    ) -> None:
        region = known_region.expand_by_motion(
            (stamp_ns - known_ns) / 1e9, self._config.max_speed_m_s
        )
        is_region_heuristic = self._is_photo_mode and stamp_ns > 0
        hypotheses, failure_count = self._hypotheses, self._failure_count
        primary = hypotheses.primary
        tracked = None if primary is None else level_track_pose(primary, query, self._config)
        if prior := self._convert_to_prior(self._fusion.predict_state(query, stamp_ns, tracked)):
            region = compute_search_region(prior)
            hypotheses = replace(hypotheses, primary=PoseTrack(prior, prior.pose[:2, 3]))
            # A global search is useless for a blank image, and could only find a duplicate area
            # while the images and dead reckoning agree on a confirmed track.
            is_confirmed = primary is not None and (
                primary.independent_area_count >= _MIN_CONFIRMED_AREA_COUNT
                and not (primary.has_wide_baseline_motion or self._fusion.has_disagreement)
            )
            if is_confirmed or not self._is_tracked:
                failure_count = 0
        elif failure_count % 2 == 0:  # a wrong prior must not exclude the true position
            region = self.priors.narrow_region(region, stamp_ns, query.auxiliary.heading_rad)
        search = partial(
            search_map,
            self.matcher,
            query,
            hypotheses,
            region,
            is_region_heuristic,
            failure_count,
            self._is_photo_mode,
        )
        if self._executor is None:
            result = Future[MapFix | Failure]()
            result.set_result(search())
        else:
            result = self._executor.submit(search)
        self._attempt = _SearchAttempt(
            result, stamp_ns, view, camera, query, self._hypotheses, region
        )
        self._next_attempt_ns = stamp_ns + round(0.99e9 * self._config.fix_interval_s)
        if self._executor is not None:
            result.add_done_callback(partial(_record_duration, self._attempt, time.monotonic()))

    def _finish_attempt(self, attempt: _SearchAttempt) -> Location:
        """Apply the result of `attempt`, and return it as the location of the attempt's frame."""
        self._attempt, fix, pinhole = None, attempt.future.result(), attempt.query.pinhole
        if (
            self._unverified_motion_ns is not None
            and attempt.stamp_ns >= self._unverified_motion_ns
        ):
            self._unverified_motion_ns = None
        has_positions = self._is_dead_reckoning or self._hypotheses.primary is not None
        if self._next_attempt_ns is not None and has_positions and not attempt.is_newest:
            # The search has competed with tracking, so it leaves half of the time to that.
            busy_s = attempt.duration_s + min(attempt.duration_s, _MAX_SEARCH_PAUSE_S)
            self._next_attempt_ns = max(
                self._next_attempt_ns, attempt.stamp_ns + round(1e9 * busy_s)
            )
        if isinstance(fix, Failure):
            self._fusion.update_filters(attempt.query, attempt.stamp_ns, None)
            self._failure_count, self._failure_reason = self._failure_count + 1, fix.reason
            return Location(attempt.view, None, "", fix.reason, True, self._reset_count)
        region, pose_estimate = attempt.region, fix.pose_estimate
        is_in_region = (
            math.dist(region.centre_m, pose_estimate.pose[:2, 3])
            < region.radius_m + pose_estimate.radius_m
        )
        is_expected = is_in_region or self._is_photo_mode
        hypotheses = attempt.hypotheses.apply_fix(pinhole, fix, is_expected)
        measured = level_track_pose(PoseTrack.from_fix(fix), attempt.query, self._config)
        is_predicted = self._fusion.is_fix_predicted(attempt.query, attempt.stamp_ns, measured)
        if is_predicted and hypotheses.alternative:  # the image track has drifted
            hypotheses = PoseHypotheses(PoseTrack.from_fix(fix))
        self._failure_count, self._failure_reason = (
            0,
            "a fix contradicts the track, and awaits confirmation",
        )
        position, is_jump = None, False
        if hypotheses.primary and hypotheses.alternative is None:
            previous = attempt.hypotheses.primary
            is_continuous = previous.fuse_fix(pinhole, fix) if previous else is_expected
            is_jump = self._has_reported_position and not is_continuous
            self._failure_reason, self._has_reported_position = "", True
            tracked = level_track_pose(hypotheses.primary, attempt.query, self._config)
            position = compute_position(tracked, attempt.camera, self.geo_map, self._config)
            self.priors.verify_priors(attempt.stamp_ns, position)
            self._last_known_region = compute_search_region(pose_estimate), attempt.stamp_ns
        elif attempt.hypotheses.primary is None:  # only dead reckoning contradicts the fix
            self._fusion.record_unconfirmed_fix(attempt.query, attempt.stamp_ns, measured)
        accepted_fix = measured if position else None
        has_restarted = self._fusion.update_filters(attempt.query, attempt.stamp_ns, accepted_fix)
        self._reset_count += has_restarted if self._is_dead_reckoning else is_jump
        if attempt.motions is not None:
            for motion in attempt.motions:
                hypotheses = hypotheses.propagate_poses(pinhole, motion, self.geo_map.ground)
            self._hypotheses = hypotheses
        method = fix.method if position else ""
        return Location(
            attempt.view, position, method, self._failure_reason, True, self._reset_count
        )


def _record_duration(attempt: _SearchAttempt, start_s: float, _: object) -> None:
    attempt.duration_s = time.monotonic() - start_s


def _convert_to_image_axes(aids: AuxiliaryMeasurements, camera: Camera) -> AuxiliaryMeasurements:
    """Rectification rotates the image's axes away from those of the optical frame."""
    rotation = camera.image_from_optical
    base_from_optical = np.eye(4) if aids.base_from_camera is None else aids.base_from_camera
    return replace(
        aids,
        down=None if aids.down is None else rotation @ aids.down,
        base_from_camera=base_from_optical @ make_pose(rotation.T),
    )
