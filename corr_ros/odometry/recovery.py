"""Wide-baseline matching against keyframes, for relocalisation and monocular initialisation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
import poselib

from corr_ros.core.stages import Detector
from corr_ros.core.types import Failure, Features, Frame, Matches, TwoViewPose
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.matching.stacked_pyramid import StackedPyramid, get_level_image
from corr_ros.odometry.checks.camera_mask import remove_stationary_minority
from corr_ros.odometry.local_map import LocalMap

_ASSOCIATION_RADIUS_CELLS = 0.6  # from a landmark to the match that is assigned its depth
_RAY_TOLERANCE = 0.012  # PnP inlier threshold, in ray units
_MAX_DEPTH_RATIO = 200.0  # relative to the typical depth
_MIN_INLIER_COUNT = 8
_OLDER_KEYFRAMES_PER_ATTEMPT = 2


@dataclass(frozen=True)
class RecoveryStages:
    """The pair pipeline's stages. Detectors are tried in order, the cheapest first."""

    detectors: Sequence[Detector]
    match_features: Callable[[Features, Features], Matches]
    estimate_pose: Callable[[Matches, Floats | None], TwoViewPose | Failure]  # with a prior


@dataclass(frozen=True)
class WideBaselineMatcher:
    """Matches one frame against keyframes. Features are detected on demand."""

    stages: RecoveryStages
    local_map: LocalMap
    pyramid: StackedPyramid
    _features: dict[int, Features] = field(default_factory=dict)

    def match_keyframe(self, slot: int, detector_index: int = 0) -> Matches:
        """Return the matches from keyframe `slot` to the frame, at the working resolution."""
        feature_pair = []
        for cache, pyramid in (
            (self.local_map.keyframes[slot].features, self.local_map.get_pyramid(slot)),
            (self._features, self.pyramid),
        ):
            if detector_index not in cache:
                image = np.ascontiguousarray(get_level_image(pyramid, 0))
                cache[detector_index] = self.stages.detectors[detector_index](
                    Frame(image, self.local_map.working_camera.working_view)
                )
            feature_pair.append(cache[detector_index])
        features = self.local_map.keyframes[slot].features
        for evicted_index in [
            key for key in features if key > 0 and slot != self.local_map.active_slots[-1]
        ]:
            del features[evicted_index]
        matches = self.stages.match_features(*feature_pair)
        return remove_stationary_minority(
            matches.select(~self.local_map.mask.contains(matches.xy_a))
        )

    def generate_pose_hypotheses(self, predicted_pose: Floats, attempt: int) -> Iterator[Floats]:
        """Yield coarse (4, 4) world_from_camera poses, the most probable first.

        Each `attempt` also matches different older keyframes, ordered by distance from
        `predicted_pose`.
        """
        newest_slot, older_slots = self.local_map.active_slots[-1], self.local_map.active_slots[:-1]
        older_slots.sort(
            key=lambda slot: self._compute_pose_distance(self.local_map.poses[slot], predicted_pose)
        )
        other_slots = [
            older_slots[(attempt * _OLDER_KEYFRAMES_PER_ATTEMPT + i) % len(older_slots)]
            for i in range(2)
            if older_slots
        ]
        candidates = [(newest_slot, 0), *((slot, 0) for slot in dict.fromkeys(other_slots))]
        candidates += [
            (newest_slot, detector_index) for detector_index in range(1, len(self.stages.detectors))
        ]
        for slot, detector_index in candidates:
            if (
                pose := self._solve_pnp(slot, self.match_keyframe(slot, detector_index))
            ) is not None:
                yield pose

    def _compute_pose_distance(self, a: Floats, b: Floats) -> float:
        parallax = np.linalg.norm(a[:3, 3] - b[:3, 3]) * self.local_map.typical_inverse_depth
        return float(parallax + np.linalg.norm(a[:3, 2] - b[:3, 2]))

    def _solve_pnp(self, slot: int, matches: Matches) -> Floats | None:
        """Solve PnP, assigning `matches` the depths of adjacent landmarks in keyframe `slot`."""
        local_map, camera = self.local_map, self.local_map.working_camera.working_view.camera
        landmarks = local_map.landmarks.take(local_map.find_observed_landmarks([slot]))
        landmarks = landmarks[local_map.has_known_depth(landmarks)]
        if len(matches) < _MIN_INLIER_COUNT or len(landmarks) < _MIN_INLIER_COUNT or camera is None:
            return None
        keyframe_points = local_map.compute_homogeneous_points(
            landmarks, invert_pose(local_map.poses[slot])
        )
        keyframe_points = keyframe_points / keyframe_points[:, 2:3]
        rays_a, rays_b = camera.undistort(matches.xy_a), camera.undistort(matches.xy_b)
        nearest_indices, distances = _find_nearest_neighbours(keyframe_points[:, :2], rays_a)
        is_near = distances < _ASSOCIATION_RADIUS_CELLS * local_map.cell_px / camera.focal_px
        is_near &= np.isfinite(rays_b[nearest_indices]).all(axis=1)
        if np.count_nonzero(is_near) < _MIN_INLIER_COUNT:
            return None
        nearest_indices = nearest_indices[is_near]
        inverse_depths = np.maximum(
            keyframe_points[is_near, 3:], local_map.typical_inverse_depth / _MAX_DEPTH_RATIO
        )
        points = (
            np.column_stack([rays_a[nearest_indices], np.ones(len(nearest_indices))])
            / inverse_depths
        )
        pinhole_camera = {
            "model": "SIMPLE_PINHOLE",
            "width": 0,
            "height": 0,
            "params": [1 / _RAY_TOLERANCE, 0, 0],
        }
        options = {"max_reproj_error": 1.0, "min_iterations": 30, "max_iterations": 500}
        pose, info = poselib.estimate_absolute_pose(
            rays_b[nearest_indices] / _RAY_TOLERANCE,
            points,
            pinhole_camera,
            options,
            {"max_iterations": 10},
        )
        if info["num_inliers"] < _MIN_INLIER_COUNT:
            return None
        return np.asarray(local_map.poses[slot] @ invert_pose(make_pose(pose.R, pose.t)))


def _find_nearest_neighbours(queries: Array, points: Array) -> tuple[Array, Array]:
    """Return the index of the nearest of `points` to each of `queries`, and its distance."""
    query, train = (np.nan_to_num(xy, nan=1e3).astype(np.float32) for xy in (queries, points))
    distances, indices = cv2.batchDistance(query, train, cv2.CV_32F, K=1)
    return indices[:, 0], distances[:, 0]


def compute_median_inverse_depth(matches: Matches, a_from_b: Floats) -> float:
    """Return the median inverse depth in view b of `matches`, triangulated with `a_from_b`."""
    camera = matches.view_b.camera
    assert camera is not None
    a, b = (
        np.column_stack([camera.undistort(xy), np.ones(len(xy))])
        for xy in (matches.xy_a, matches.xy_b)
    )
    rotation_term, translation_term = (
        np.cross(a, b @ a_from_b[:3, :3].T),
        np.cross(a, a_from_b[:3, 3]),
    )
    return float(
        np.median(
            -(rotation_term * translation_term).sum(axis=1)
            / ((translation_term**2).sum(axis=1) + 1e-12)
        )
    )
