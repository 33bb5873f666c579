"""Coarse-to-fine tracking of the local map's landmarks from an initial pose estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.frontend.depth_search import sample_depth_image
from corr_ros.frontend.patch_tracking import select_landmarks, track_landmarks
from corr_ros.geometry.arrays import Array, Bools, Float32s, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, StackedPyramid
from corr_ros.odometry.checks.camera_mask import STATIONARY_TOLERANCE_PX
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.landmark_scores import compute_fit_weights, score_track
from corr_ros.odometry.local_map import LocalMap
from corr_ros.odometry.motion_model import compute_image_motion_rad
from corr_ros.odometry.pose_fit import (
    COARSE_NOISE_PX,
    FITTED_INVERSE_DEPTH,
    SQUARED_ERROR,
    CameraState,
    PoseProblem,
    build_observation_table,
    refine_pose,
    select_best_hypothesis,
)
from corr_ros.odometry.residuals import OUTLIER_THRESHOLD
from corr_ros.odometry.self_calibration import AngularVelocityEstimate
from corr_ros.odometry.tracking_covariance import estimate_tracking_covariance

_MIN_CONFIDENT_SUPPORT, _MIN_CONFIRMING_SUPPORT = 0.55, 0.65
_MAX_COARSE_LANDMARK_COUNT = 120
_NOISE_RANGE_PX = (0.04, 1.5)
_CHI_SQUARE_MEDIAN = 1.39  # for two degrees of freedom
_MAX_NEGLIGIBLE_SHIFT_PX = 2.0


@dataclass(frozen=True, eq=False)
class TrackingResult:
    """The result of tracking one frame in the map. Arrays have one row per searched landmark."""

    pose: Floats  # world_from_camera
    ray_correction: Floats
    angular_velocity: AngularVelocityEstimate
    covariance: Floats  # (6, 6) relative to the map, in the camera's axes
    landmark_indices: Array
    observations: Array
    inverse_depths: Floats
    is_inlier: Bools
    is_stationary: Bools  # observed at the same pixel as in its host
    stationary_fraction: float  # of the inliers
    noise_px: float  # the residual that the patches' own errors do not explain
    support: float  # the inlier fraction, weighted by landmark reliability
    weighted_inlier_count: float  # weighted by static probability

    @property
    def is_confident(self) -> bool:
        return self.support >= _MIN_CONFIDENT_SUPPORT

    @cached_property
    def inlier_xy(self) -> Array:
        return stack_pixels(self.observations).compress(self.is_inlier, axis=0)


def stack_pixels(observations: Array) -> Array:
    """Return the (N, 2) pixels of `observations` (N,)."""
    return np.array([observations["u"], observations["v"]]).T


@dataclass(frozen=True, slots=True, eq=False)
class LandmarkTracker:
    """Tracks one frame. With `is_rotation_only`, the position is fixed at its initial estimate."""

    config: OdometryConfig
    local_map: LocalMap
    pyramid: StackedPyramid
    depth_m: Float32s | None
    predict_angular_velocity: Callable[[Floats], AngularVelocityEstimate]  # from the frame's pose
    is_rotation_only: bool

    def __call__(self, initial_pose: Floats) -> TrackingResult | None:
        indices = self._select_visible_landmarks(initial_pose)
        sample_indices = indices[:: len(indices) // _MAX_COARSE_LANDMARK_COUNT + 1]
        problem = self._build_pose_problem(
            self.local_map.landmarks.take(sample_indices), initial_pose, None, LEVEL_COUNT - 1
        )[0]
        if problem.row_count < 8:
            return None
        step, ray_correction = select_best_hypothesis(problem, self._initial_noise_px)
        inlier_count = np.count_nonzero(problem.get_column(SQUARED_ERROR) < OUTLIER_THRESHOLD)
        if inlier_count < max(8, 0.1 * len(sample_indices)):
            return None
        is_near = self._is_negligible_step(step)
        return self.refine_track(initial_pose @ step, ray_correction, indices if is_near else None)

    def track_accurate_prediction(self, predicted_pose: Floats) -> TrackingResult | None:
        """Omit the coarse search. Return None unless the result confirms `predicted_pose`."""
        angular_velocity = self.predict_angular_velocity(predicted_pose)
        ray_correction = self.local_map.calibration.predict_ray_correction(angular_velocity)
        track = self.refine_track(predicted_pose, ray_correction)
        return track if self.confirms_pose(track, predicted_pose) else None

    def confirms_pose(self, track: TrackingResult | None, pose: Floats) -> bool:
        """Return whether `track` is well supported, and differs negligibly from `pose` (4, 4)."""
        if track is None or track.support < _MIN_CONFIRMING_SUPPORT:
            return False
        return self._is_negligible_step(invert_pose(pose) @ track.pose)

    def _is_negligible_step(self, step: Floats) -> bool:
        """Return whether `step` (4, 4) changes neither the visible landmarks nor their search."""
        shift_rad = compute_image_motion_rad(step, self.local_map.typical_inverse_depth)
        return shift_rad * self.local_map.working_camera.focal_px < _MAX_NEGLIGIBLE_SHIFT_PX

    @property
    def _initial_noise_px(self) -> float:
        return min(3 * self.local_map.latest_noise_px, COARSE_NOISE_PX)

    def refine_track(
        self, initial_pose: Floats, ray_correction: Floats, indices: Array | None = None
    ) -> TrackingResult | None:
        """Track from an `initial_pose` (world_from_camera) that is accurate to a few pixels.

        `indices` are the visible landmarks, if known. Return None if there are too few inliers.
        """
        indices = self._select_visible_landmarks(initial_pose) if indices is None else indices
        landmarks = self.local_map.landmarks.take(indices)
        problem, observations, tracked_rows = self._build_pose_problem(
            landmarks, initial_pose, ray_correction, 1
        )
        if problem.row_count < self.config.min_inliers:
            return None
        state, tracked = (
            CameraState(np.eye(4), ray_correction.copy()),
            observations.take(tracked_rows),
        )
        has_depth = self.local_map.has_known_depth(landmarks)
        noise_px = self._fit_noise_px(problem, state, tracked, has_depth.take(tracked_rows))
        information = refine_pose(problem, state, noise_px, 1.0, 3)
        is_inlier, inverse_depths, is_stationary = _classify_observations(
            problem, tracked_rows, landmarks, observations
        )
        if (inlier_count := np.count_nonzero(is_inlier)) < self.config.min_inliers:
            return None
        stationary_fraction = np.count_nonzero(is_stationary & is_inlier) / inlier_count
        covariance = estimate_tracking_covariance(
            self.local_map,
            problem,
            information,
            tracked,
            stationary_fraction,
            noise_px,
            ray_correction,
        )
        pose = orthonormalise_pose(initial_pose @ state.pose)
        landmark_arrays = indices, observations, inverse_depths, is_inlier, is_stationary
        return TrackingResult(
            pose,
            state.ray_correction,
            self.predict_angular_velocity(pose),
            covariance,
            *landmark_arrays,
            float(stationary_fraction),
            noise_px,
            *score_track(landmarks, is_inlier, self._select_scoring_landmarks(has_depth)),
        )

    def _fit_noise_px(
        self, problem: PoseProblem, state: CameraState, observations: Array, has_depth: Bools
    ) -> float:
        """Refine `state`; return the noise at which the median error is the chi-square median."""
        rows = np.flatnonzero(self._select_scoring_landmarks(has_depth))
        variances = np.minimum(observations["xx"], observations["yy"])
        patch_variance = _select_median((variances / observations["pixel_size"] ** 2).take(rows))
        noise_px, (low, high) = self._initial_noise_px, _NOISE_RANGE_PX
        for _ in range(3):
            refine_pose(problem, state, noise_px, 1.0, 2)
            ratio = (
                _select_median(problem.get_column(SQUARED_ERROR).take(rows)) / _CHI_SQUARE_MEDIAN
            )
            variance = (noise_px**2 + patch_variance) * ratio - patch_variance
            noise_px = math.sqrt(min(max(low**2, variance), high**2))
        return noise_px

    def _select_scoring_landmarks(self, has_depth: Bools) -> Bools:
        """Select the landmarks of known depth, if enough: the others also fit many wrong poses."""
        return has_depth | (np.count_nonzero(has_depth) < self.config.min_inliers)

    def _select_visible_landmarks(self, initial_pose: Floats) -> Array:
        camera_from_hosts = invert_pose(initial_pose) @ self.local_map.poses
        return select_landmarks(
            self.local_map.landmarks,
            self.local_map.stored_indices,
            camera_from_hosts,
            self.local_map.working_camera.projection_table,
            self.local_map.cell_px,
        )

    def _build_pose_problem(
        self, landmarks: Array, initial_pose: Floats, ray_correction: Floats | None, level: int
    ) -> tuple[PoseProblem, Array, Array]:
        """Return the pose problem, one observation per landmark, and the rows that were tracked."""
        camera_from_hosts = invert_pose(initial_pose) @ self.local_map.poses
        calibration, angular_velocity = (
            self.local_map.calibration,
            self.predict_angular_velocity(initial_pose),
        )
        prior_ray_correction = calibration.predict_ray_correction(angular_velocity)
        observations = self._track_landmarks(
            landmarks,
            camera_from_hosts,
            prior_ray_correction if ray_correction is None else ray_correction,
            level,
        )
        if self.depth_m is not None:
            scale_factor = (
                self.depth_m.shape[1] / self.local_map.working_camera.projection_table.width
            )
            sample_depth_image(observations, self.depth_m, scale_factor, self.config.depth_noise)
        rows = observations["correlation"].nonzero()[0]
        position_information = self.local_map.typical_inverse_depth**2 * (
            1e16 if self.is_rotation_only else 10.0
        )
        priors = (
            position_information,
            prior_ray_correction,
            calibration.compute_rolling_shutter_information(angular_velocity),
        )
        weights = compute_fit_weights(landmarks, rows)
        table = build_observation_table(landmarks, observations, rows, weights, camera_from_hosts)
        return PoseProblem(table, len(rows), *priors), observations, rows

    def measure_correlations(self, indices: Array, pose: Floats, ray_correction: Floats) -> Array:
        """Return (N,) patch correlations of the landmarks `indices` at `pose`; zero if
        not found.
        """
        landmarks, camera_from_hosts = (
            self.local_map.landmarks.take(indices),
            invert_pose(pose) @ self.local_map.poses,
        )
        return np.asarray(
            self._track_landmarks(landmarks, camera_from_hosts, ray_correction, 1)["correlation"]
        )

    def _track_landmarks(
        self, landmarks: Array, camera_from_hosts: Floats, ray_correction: Floats, level: int
    ) -> Array:
        image_arguments = (
            self.local_map.working_camera.projection_table,
            ray_correction,
            self.pyramid,
        )
        return track_landmarks(
            landmarks, self.local_map.pyramid_stacks, camera_from_hosts, *image_arguments, level
        )


@compile_fast_kernel
def _classify_observations(
    problem: PoseProblem, tracked_rows: Array, landmarks: Array, observations: Array
) -> tuple[Bools, Floats, Bools]:
    """Return `is_inlier`, `inverse_depths` and `is_stationary` of a `TrackingResult`."""
    is_inlier, inverse_depths = np.zeros(len(landmarks), np.bool_), np.zeros(len(landmarks))
    is_stationary = np.zeros(len(landmarks), np.bool_)
    for i in range(len(tracked_rows)):
        row, block, lane = tracked_rows[i], i // FLOAT_LANE_COUNT, i % FLOAT_LANE_COUNT
        is_inlier[row] = problem.table[block, SQUARED_ERROR, lane] < OUTLIER_THRESHOLD
        inverse_depths[row] = problem.table[block, FITTED_INVERSE_DEPTH, lane]
    for row in range(len(landmarks)):
        landmark, observation = landmarks[row], observations[row]
        dx, dy = observation.x - landmark.measured_x, observation.y - landmark.measured_y
        tolerance = STATIONARY_TOLERANCE_PX * observation.pixel_size
        is_stationary[row] = dx * dx + dy * dy < tolerance * tolerance
    return is_inlier, inverse_depths, is_stationary


def _select_median(values: Array) -> float:
    """Return the upper median of `values`, which are reordered; much faster than `np.median`."""
    values.partition(len(values) // 2)
    return float(values[len(values) // 2])


def orthonormalise_pose(pose: Floats) -> Floats:
    """Remove the rounding errors of `pose` in place: repeated products would amplify them."""
    rotation = pose[:3, :3]
    pose[:3, :3] = rotation @ (1.5 * np.eye(3) - 0.5 * rotation.T @ rotation)
    return pose
