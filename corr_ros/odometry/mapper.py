"""Keyframe insertion: new landmarks, their depths, and bundle adjustment."""

from dataclasses import replace

import numpy as np

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.core.types import Frame
from corr_ros.frontend.corners import detect_new_corners
from corr_ros.frontend.depth_search import sample_depth_image, search_depths
from corr_ros.frontend.projection_table import MAX_RAY_COORDINATE, ProjectionTable
from corr_ros.frontend.ray_correction import (
    RAY_CORRECTION_SIZE,
    correct_inverse_depths,
    correct_rays,
)
from corr_ros.frontend.record_dtypes import LANDMARK_DTYPE, OBSERVATION_DTYPE
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.matching.stacked_pyramid import StackedPyramid
from corr_ros.odometry.checks.periodicity import find_texture_periods
from corr_ros.odometry.checks.stereo_check import (
    StereoMonitor,
    check_disparity,
    check_epipolar_errors,
    check_tracked_depths,
)
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.keyframe_policy import is_camera_stationary
from corr_ros.odometry.landmark_scores import INITIAL_QUALITY_SCORE
from corr_ros.odometry.local_map import LocalMap, WorkingCamera
from corr_ros.odometry.self_calibration import AngularVelocityEstimate
from corr_ros.odometry.sliding_window import PoseFactor, adjust_window
from corr_ros.odometry.surface_slopes import fit_surface_slopes
from corr_ros.odometry.tracker import (
    LandmarkTracker,
    TrackingResult,
    orthonormalise_pose,
)

SearchViews = tuple[
    tuple[StackedPyramid, ProjectionTable], tuple[StackedPyramid, ProjectionTable], Floats, Floats
]  # for search_depths

_MAX_DISPARITY_FRACTION = 0.25  # of the image's width
_MAX_INVERSE_DEPTH_RATIO = 6.0  # of the monocular search limit to the typical inverse depth
_SURFACE_RADIUS_CELLS = 2.5
_PERIOD_SEARCH_INTERVAL = 4  # frames, while the texture is not periodic
_PLANE_RELATIVE_STD = 0.03  # of the inverse depth of a point that is assumed to lie on a plane


class LocalMapper:
    def __init__(
        self, config: OdometryConfig, local_map: LocalMap, stereo_monitor: StereoMonitor
    ) -> None:
        self.config, self.local_map, self.stereo_monitor = config, local_map, stereo_monitor
        self.has_depths = False  # a monocular map has none until the camera has translated
        self.pose_factor: PoseFactor | None = None  # for the next bundle adjustment
        self._next_period_search_frame = 0
        self._right_camera: WorkingCamera | None = None

    def add_keyframe(
        self,
        frame: Frame,
        pyramid: StackedPyramid,
        pose: Floats,
        angular_velocity: AngularVelocityEstimate,
        track: TrackingResult | None = None,
        plane: Floats | None = None,
    ) -> int:
        """Insert `frame` as a keyframe at `pose` (world_from_camera), and return its slot.

        The inliers of `track` become its observations. The product of `plane` (3,), if given, with
        a ray is that ray's prior inverse depth.
        """
        local_map = self.local_map
        ray_correction = (
            local_map.calibration.predict_ray_correction(angular_velocity)
            if track is None
            else track.ray_correction
        )
        slot = local_map.add_keyframe(pyramid, pose, angular_velocity, ray_correction)
        indices, tracked_observations = np.zeros(0, np.int64), np.zeros(0, OBSERVATION_DTYPE)
        if track is not None:  # evicting a keyframe may have removed some of its landmarks
            is_retained = track.is_inlier & (
                local_map.landmarks["quality_score"][track.landmark_indices] > 0
            )
            indices, tracked_observations = (
                track.landmark_indices[is_retained],
                track.observations.compress(is_retained),
            )
        new_observations = self._detect_corners(pyramid, tracked_observations)
        points = self._build_hosted_points(indices, tracked_observations, new_observations, slot)
        if plane is not None:
            _set_plane_depth_priors(points, plane)
        observations = np.concatenate(
            [tracked_observations, new_observations], dtype=OBSERVATION_DTYPE
        )
        self._measure_depths(frame, pyramid, points, observations, len(tracked_observations))
        local_map.add_observations(slot, indices, observations[: len(tracked_observations)])
        self._add_new_landmarks(slot, points, observations, len(tracked_observations))
        is_monocular = frame.depth_m is None and frame.right is None
        adjust_window(
            local_map, self.config.window, not self.has_depths, is_monocular, self.pose_factor
        )
        local_map.keyframes[slot].occupied_cell_count = local_map.count_occupied_cells(observations)
        if local_map.frame_number >= self._next_period_search_frame:
            local_map.keyframes[slot].periods = periods = find_texture_periods(local_map, slot)
            if self.has_depths and track is not None and not len(periods):
                self._next_period_search_frame = local_map.frame_number + _PERIOD_SEARCH_INTERVAL
        return slot

    def initialise_monocular_map(
        self,
        frame: Frame,
        tracker: LandmarkTracker,
        slot: int,
        relative_pose: Floats,
        plane: Floats | None,
    ) -> TrackingResult | None:
        """Build the first monocular map with depths from keyframe `slot` and `frame`.

        `relative_pose` (4, 4) is keyframe_from_frame. The product of `plane` (3,), if given, with a
        ray of `frame` is its prior inverse depth. If `frame` cannot be tracked in the new map,
        return None and leave the map without depths.
        """
        local_map = self.local_map
        for other_slot in [
            keyframe_slot for keyframe_slot in local_map.active_slots if keyframe_slot != slot
        ]:
            local_map.remove_keyframe(other_slot)
        quality_scores, typical_inverse_depth = (
            local_map.landmarks["quality_score"].copy(),
            local_map.typical_inverse_depth,
        )
        local_map.landmarks["quality_score"], self.has_depths = 0, True
        pose = orthonormalise_pose(local_map.poses[slot] @ relative_pose)
        newest_slot = self.add_keyframe(
            frame, tracker.pyramid, pose, tracker.predict_angular_velocity(pose), None, plane
        )
        triangulated_count = np.count_nonzero(
            local_map.landmarks["observer_mask"][local_map.find_observed_landmarks([newest_slot])]
        )
        min_count = (2 if plane is None else 1) * self.config.min_inliers
        if triangulated_count >= min_count:
            refine = replace(tracker, is_rotation_only=False).refine_track
            if (
                track := refine(
                    local_map.poses[newest_slot], local_map.ray_corrections[newest_slot]
                )
            ) is not None:
                return track
        local_map.remove_keyframe(newest_slot)
        local_map.landmarks["quality_score"], local_map.typical_inverse_depth = (
            quality_scores,
            typical_inverse_depth,
        )
        self.has_depths = False
        return None

    def _detect_corners(self, pyramid: StackedPyramid, tracked_observations: Array) -> Array:
        xy = detect_new_corners(pyramid, self.local_map.cell_px, tracked_observations)
        local_map = self.local_map
        if len(local_map.active_slots) > 1:
            previous_slot, newest_slot = local_map.active_slots[-2:]
            relative_pose = (
                invert_pose(local_map.poses[previous_slot]) @ local_map.poses[newest_slot]
            )
            if not is_camera_stationary(relative_pose, local_map.typical_inverse_depth):
                local_map.mask.update_cells(xy, pyramid, local_map.get_pyramid(previous_slot))
        xy = xy[~local_map.mask.contains(xy)]
        rays = self.local_map.working_camera.unproject_pixels(xy)
        is_usable = np.abs(rays).max(axis=1, initial=0) < MAX_RAY_COORDINATE
        is_usable &= (
            xy[:, 1] < (1 - self.config.ignore_bottom) * self.local_map.working_camera.size[1]
        )
        corners = np.zeros(np.count_nonzero(is_usable), OBSERVATION_DTYPE)
        (corners["u"], corners["v"]), (corners["x"], corners["y"]) = (
            xy[is_usable].T,
            rays[is_usable].T,
        )
        corners["xx"] = corners["yy"] = 1.0  # a host's observation does not constrain its own rays
        return corners

    def _build_hosted_points(
        self, indices: Array, tracked_observations: Array, new_observations: Array, slot: int
    ) -> Array:
        """Return the tracked landmarks and the new corners, parameterised in keyframe `slot`."""
        local_map = self.local_map
        tracked_landmarks = local_map.landmarks.take(indices)
        camera_points = local_map.compute_homogeneous_points(
            tracked_landmarks, invert_pose(local_map.poses[slot])
        )
        points = np.zeros(len(tracked_observations) + len(new_observations), LANDMARK_DTYPE)
        for axis in "xy":
            points[axis] = points[f"measured_{axis}"] = np.concatenate(
                [tracked_observations[axis], new_observations[axis]]
            )
        self._set_depth_priors(points, slice(None))
        points["inverse_depth"][: len(tracked_observations)] = (
            camera_points[:, 3] / camera_points[:, 2]
        )
        points["variance"][: len(tracked_observations)] = tracked_landmarks["variance"]
        points["latest_inverse_depth"] = points["inverse_depth"]
        points["quality_score"], points["host"] = INITIAL_QUALITY_SCORE, slot
        return points

    def _set_depth_priors(self, points: Array, selected_indices: Array | slice) -> None:
        for name in ("inverse_depth", "latest_inverse_depth", "prior_inverse_depth"):
            points[name][selected_indices] = self.local_map.typical_inverse_depth
        for name in ("variance", "prior_variance"):
            points[name][selected_indices] = (2 * self.local_map.typical_inverse_depth) ** 2

    def _measure_depths(
        self,
        frame: Frame,
        pyramid: StackedPyramid,
        points: Array,
        observations: Array,
        tracked_count: int,
    ) -> None:
        """Set the inverse depths of `observations` from the depth or right image of `frame`."""
        working_camera = self.local_map.working_camera
        if frame.depth_m is not None:
            scale_factor = frame.depth_m.shape[1] / working_camera.projection_table.width
            sample_depth_image(observations, frame.depth_m, scale_factor, self.config.depth_noise)
        elif frame.right is not None and frame.right_from_left is not None:
            if self._right_camera is None or not self._right_camera.is_valid_for(frame.right.view):
                self._right_camera = WorkingCamera.from_frame(frame.right, self.config.max_side_px)
            right = (
                self._right_camera.build_pyramid(frame.right.image),
                self._right_camera.projection_table,
            )
            baseline_m = float(np.linalg.norm(frame.right_from_left[:3, 3]))
            baseline_px = baseline_m * working_camera.focal_px
            max_inverse_depth = (
                _MAX_DISPARITY_FRACTION * working_camera.projection_table.width / baseline_px
            )
            is_new = (np.arange(len(points)) >= tracked_count) | ~self.local_map.has_known_depth(
                points
            )
            # Both images have the same ray correction, so their measured rays are compared.
            views = (
                (pyramid, working_camera.projection_table),
                right,
                frame.right_from_left.copy(),
                np.zeros(RAY_CORRECTION_SIZE),
            )
            is_requested = np.ones(len(points), np.bool_)
            initial_matches, matches = self._search_second_view(
                points, is_new, is_requested, max_inverse_depth, views
            )
            error_message = (
                ("" if tracked_count else check_disparity(observations, matches, baseline_m))
                or check_epipolar_errors(
                    points.compress(is_new),
                    initial_matches,
                    frame.right_from_left,
                    not tracked_count,
                )
                or check_tracked_depths(
                    points.compress(~is_new), matches.compress(~is_new), baseline_px
                )
            )
            self.stereo_monitor.record_check(error_message)
            if not error_message:
                for name in ("inverse_depth", "depth_weight"):
                    observations[name] = matches[name]

    def _search_second_view(
        self,
        points: Array,
        is_new: Array,
        is_requested: Array,
        max_inverse_depth: float,
        views: SearchViews,
    ) -> tuple[Array, Array]:
        """Match `points` in a second image: with fronto-parallel patches, then with fitted slopes.

        New points are searched for along their epipolar curves, and the others at their predicted
        pixels. The first result has one row per new point, and the second one row per point.
        """
        points, new_indices = points.copy(), np.flatnonzero(is_new)
        initial_matches = search_depths(
            points.take(new_indices),
            np.tile([0.0, max_inverse_depth], (len(new_indices), 1)),
            *views,
        )
        has_depth = self.local_map.has_known_depth(points) & ~is_new
        has_depth[new_indices] = initial_matches["depth_weight"] > 0
        _update_depths(points, new_indices, initial_matches)
        search_indices = np.flatnonzero(has_depth & is_requested)
        self._fit_slopes(points, has_depth, search_indices)
        matches = np.zeros(len(points), OBSERVATION_DTYPE)
        ranges = np.repeat(points["inverse_depth"][search_indices, None], 2, axis=1)
        matches.put(search_indices, search_depths(points.take(search_indices), ranges, *views))
        return initial_matches, matches

    def _fit_slopes(self, points: Array, has_depth: Array, selected_indices: Array) -> None:
        known = points.compress(has_depth)
        known = known.take(known["y"].argsort(kind="stable"))
        radius = (
            _SURFACE_RADIUS_CELLS * self.local_map.cell_px / self.local_map.working_camera.focal_px
        )
        fit_surface_slopes(
            points,
            selected_indices,
            np.column_stack([known["x"], known["y"], known["inverse_depth"]]),
            radius,
        )

    def _add_new_landmarks(
        self, slot: int, points: Array, observations: Array, tracked_count: int
    ) -> None:
        """Add the new `points`.

        Those without a sensor depth are matched in the previous keyframe.
        """
        local_map = self.local_map
        corrected = observations.copy()
        correct_inverse_depths(corrected, local_map.ray_corrections[slot])
        correct_rays(points, np.arange(len(points)), local_map.ray_corrections)
        _update_depths(points, np.arange(len(points)), corrected)
        needs_search = observations["depth_weight"] == 0
        needs_search[:tracked_count] = False
        matches = np.zeros(len(points), OBSERVATION_DTYPE)
        if len(local_map.active_slots) > 1 and needs_search.any():
            previous_slot = local_map.active_slots[-2]
            host_view, previous_view = (
                (local_map.get_pyramid(keyframe_slot), local_map.working_camera.projection_table)
                for keyframe_slot in (slot, previous_slot)
            )
            views = (
                host_view,
                previous_view,
                invert_pose(local_map.poses[previous_slot]) @ local_map.poses[slot],
                local_map.ray_corrections[previous_slot],
            )
            max_inverse_depth = _MAX_INVERSE_DEPTH_RATIO * local_map.typical_inverse_depth
            _, matches = self._search_second_view(
                points,
                needs_search & ~local_map.has_known_depth(points),
                needs_search,
                max_inverse_depth,
                views,
            )
            _update_depths(points, np.arange(len(points)), matches)
            matches["depth_weight"] = 0
        is_measured = (observations["depth_weight"] > 0) | local_map.has_known_depth(points)
        if np.count_nonzero(is_measured) >= self.config.min_inliers:
            typical_inverse_depth = float(np.median(points["inverse_depth"][is_measured]))
            median_std = float(np.sqrt(np.median(points["variance"][is_measured])))
            local_map.typical_inverse_depth = max(typical_inverse_depth, 4 * median_std)
        if len(local_map.active_slots) == 1:  # only now is the scene's depth known
            self._set_depth_priors(points, np.flatnonzero(observations["depth_weight"] == 0))
        self._fit_slopes(
            points, is_measured, tracked_count + np.flatnonzero(is_measured[tracked_count:])
        )
        indices = local_map.add_landmarks(slot, points[tracked_count:])
        has_sensor_depth = observations["depth_weight"][tracked_count:] > 0
        local_map.add_observations(
            slot, indices[has_sensor_depth], observations[tracked_count:][has_sensor_depth]
        )
        if (is_matched := matches["correlation"][tracked_count:] > 0).any():
            local_map.add_observations(
                local_map.active_slots[-2], indices[is_matched], matches[tracked_count:][is_matched]
            )


def _set_plane_depth_priors(points: Array, plane: Floats) -> None:
    """Set the depth priors of the `points` below the horizon of `plane` to lie on it."""
    inverse_depths = points["x"] * plane[0] + points["y"] * plane[1] + plane[2]
    is_below = inverse_depths > 0
    for name in ("inverse_depth", "latest_inverse_depth", "prior_inverse_depth"):
        points[name][is_below] = inverse_depths[is_below]
    for name in ("variance", "prior_variance"):
        points[name][is_below] = (_PLANE_RELATIVE_STD * np.linalg.norm(plane)) ** 2


@compile_fast_kernel
def _update_depths(points: Array, indices: Array, observations: Array) -> None:
    """Copy the inverse depths of `observations` to `points[indices]`, where more precise."""
    for row in range(len(indices)):
        point, weight = points[indices[row]], np.float64(observations[row].depth_weight)
        if weight * weight * point.variance > 1:
            point.inverse_depth = point.latest_inverse_depth = observations[row].inverse_depth
            point.variance = 1 / (weight * weight)
