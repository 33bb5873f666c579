"""Verification of a candidate keyframe against a query image, which yields their relative pose.

The keyframe becomes a local map of its own, and the odometry's tracker aligns its patches with
the query: from a predicted pose, or from one that the configured matcher and pruner give. The
patches must pass the appearance check, and the depths that the query measured must agree.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np
from scipy.spatial import KDTree

from corr_ros.core.keyframes import has_known_depth
from corr_ros.core.types import Features, Frame
from corr_ros.frontend.ray_correction import RAY_CORRECTION_SIZE
from corr_ros.frontend.record_dtypes import LANDMARK_DTYPE
from corr_ros.geometry.arrays import Array, Bytes, Floats
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import invert_pose
from corr_ros.geometry.similarities import apply_scales
from corr_ros.matching.stacked_pyramid import StackedPyramid
from corr_ros.odometry.checks.camera_mask import CameraMask
from corr_ros.odometry.config import OdometryConfig
from corr_ros.odometry.local_map import LocalMap, WorkingCamera
from corr_ros.odometry.motion_model import UNKNOWN_ANGULAR_VELOCITY
from corr_ros.odometry.recovery import RecoveryStages, WideBaselineMatcher
from corr_ros.odometry.self_calibration import AngularVelocityEstimate, SelfCalibration
from corr_ros.odometry.surface_slopes import fit_surface_slopes
from corr_ros.odometry.tracker import LandmarkTracker
from corr_ros.slam.appearance_check import (
    MIN_INLIER_COUNT,
    has_changed_region,
    has_coverage,
    has_support,
)
from corr_ros.slam.keyframe_recorder import create_keyframe_points
from corr_ros.slam.keyframe_store import KeyframeStore
from corr_ros.slam.place_recognition import compute_descriptors

_INITIAL_NOISE_PX = 1.0
_MAX_CONFIRMED_POINT_COUNT = 500
_CACHED_KEYFRAME_COUNT = 32
_MIN_DEPTH_PAIR_COUNT = 15
_MAX_LOG_DEPTH_ERROR = 0.1
_SLOPE_RADIUS_CELLS = 2.5
# Of the rolling-shutter rotation, per unit of ray y.
_KNOWN_ROLLING_SHUTTER_STD, _UNKNOWN_ROLLING_SHUTTER_STD = 3e-4, 0.01


@dataclass(frozen=True, eq=False)
class PlaceQuery:
    """An image to localise in the map, with what the odometry knows about it."""

    working_camera: WorkingCamera
    image: Bytes  # at the working size
    positions: Floats  # (N, 3) landmarks in the camera frame; empty if there are no depths
    has_depth_sensor: bool
    ray_correction: Floats | None = None  # (7,), if bundle adjustment has estimated it
    features: dict[int, Features] = field(default_factory=dict)  # the matcher's cache

    @cached_property
    def pyramid(self) -> StackedPyramid:
        """The image pyramid for patch alignment."""
        return self.working_camera.build_pyramid(self.image)

    @cached_property
    def descriptors(self) -> Bytes:
        """(N, 32) descriptors for the place index."""
        return compute_descriptors(self.image)

    @cached_property
    def ray_tree(self) -> KDTree:
        """A search tree of the rays of `positions`."""
        return KDTree(self.positions[:, :2] / self.positions[:, 2:])


@dataclass(frozen=True, slots=True, eq=False)
class LoopConstraint:
    """The pose of a query relative to a keyframe of the map."""

    keyframe_id: int
    keyframe_from_query: Floats  # (4, 4) similarity; its scale is 1 if `has_scale` is false
    has_scale: bool
    noise_px: float
    points: Array  # (N,) KEYFRAME_POINT_DTYPE: the keyframe's landmarks, observed in the query
    inlier_fraction: float  # of the keyframe's patches in view
    is_changed: bool  # the images agree only in part, as those of look-alike places do
    is_verified: bool  # they agree everywhere, and over enough of the query


class _ConstantCalibration(SelfCalibration):
    """Gives the tracker a query's ray correction, which no angular velocity changes."""

    def __init__(self, ray_correction: Floats | None) -> None:
        self._ray_correction = (
            np.zeros(RAY_CORRECTION_SIZE) if ray_correction is None else ray_correction
        )
        self._rolling_shutter_std = (
            _UNKNOWN_ROLLING_SHUTTER_STD if ray_correction is None else _KNOWN_ROLLING_SHUTTER_STD
        )

    def predict_ray_correction(self, angular_velocity: AngularVelocityEstimate) -> Floats:
        return self._ray_correction.copy()

    def compute_rolling_shutter_information(
        self, angular_velocity: AngularVelocityEstimate, is_readout_given: bool = False
    ) -> float:
        return self._rolling_shutter_std**-2


class LoopVerifier:
    """Verifies keyframes of `store`. `stages` are the configured detector, matcher and pruner."""

    def __init__(
        self, config: OdometryConfig, stages: RecoveryStages, store: KeyframeStore
    ) -> None:
        self._config = config.model_copy(update={"keyframes": 4})
        self._stages, self._store = replace(stages, detectors=stages.detectors[:1]), store
        self._working_camera: WorkingCamera | None = None
        # Both caches depend on the working camera. Features are by keyframe, least recent first.
        self._features: dict[int, dict[int, Features]] = {}
        self._resampling_maps: dict[Camera | None, Array] = {}  # by a keyframe's camera

    def get_working_camera(self, frame: Frame) -> WorkingCamera:
        """Return the working camera of `frame`, which is cached while the calibration stays."""
        if self._working_camera is None or not self._working_camera.is_valid_for(frame.view):
            self._working_camera = WorkingCamera.from_frame(frame, self._config.max_side_px)
            self._features.clear()
            self._resampling_maps.clear()
        return self._working_camera

    def verify_candidate(
        self,
        query: PlaceQuery,
        node: Array,
        is_confirmed: bool,
        predicted_pose: Floats | None = None,
    ) -> LoopConstraint | None:
        """Return the pose of `query` relative to the keyframe of `node`; None if they differ.

        `is_confirmed` states that the odometry rules out a look-alike place.
        `predicted_pose` is a rigid `keyframe_from_query` that replaces feature matching.
        """
        keyframe_id = int(node["keyframe_id"])
        points = self._store.read_points(keyframe_id)
        points = points[has_known_depth(points)]
        if len(points) < MIN_INLIER_COUNT:
            return None
        if is_confirmed:  # finding a small difference between look-alike places needs all points
            points = points[:: -(-len(points) // _MAX_CONFIRMED_POINT_COUNT)]
        image = self._read_resampled_image(keyframe_id, query.working_camera)
        local_map = self._create_local_map(query, image, points, float(node["scene_depth"]))
        if predicted_pose is None:
            local_map.keyframes[0].features = self._get_cached_features(keyframe_id)
            matcher = WideBaselineMatcher(self._stages, local_map, query.pyramid, query.features)
            predicted_pose = next(matcher.generate_pose_hypotheses(np.eye(4), 0), None)
        tracker = LandmarkTracker(
            self._config, local_map, query.pyramid, None, lambda _: UNKNOWN_ANGULAR_VELOCITY, False
        )
        track = None if predicted_pose is None else tracker(predicted_pose)
        if track is None or not has_support(track.is_inlier):
            return None
        xy = local_map.project_to_pixels(track.landmark_indices, track.pose)
        xy = np.nan_to_num(xy / local_map.working_camera.size).clip(0, 1 - 1e-6)
        is_found = track.observations["correlation"] > 0
        is_changed = has_changed_region(xy, is_found, track.is_inlier, is_confirmed)
        is_verified = not is_changed and (is_confirmed or has_coverage(xy, track.is_inlier))
        indices = track.landmark_indices[track.is_inlier]
        in_query = local_map.compute_homogeneous_points(
            local_map.landmarks.take(indices), invert_pose(track.pose)
        )
        inverse_depths = in_query[:, 3] / in_query[:, 2]
        observed = create_keyframe_points(
            track.observations[track.is_inlier],
            track.ray_correction if query.ray_correction is None else query.ray_correction,
            track.noise_px,
        )
        scale = 1.0
        if has_scale := len(query.positions) >= _MIN_DEPTH_PAIR_COUNT:
            radius = local_map.cell_px / query.working_camera.focal_px
            is_metric = query.has_depth_sensor and bool(points["depth_weight"].any())
            scale = _estimate_scale(query, observed["ray"], inverse_depths, radius, is_metric)
            if np.isnan(scale):
                return None
        observed["landmark_id"] = points["landmark_id"][indices]
        observed["inverse_depth"] = scale * inverse_depths
        observed["inverse_depth_variance"] = scale**2 * points["inverse_depth_variance"][indices]
        pose = apply_scales(track.pose, scale)
        return LoopConstraint(
            keyframe_id,
            pose,
            has_scale,
            track.noise_px,
            observed,
            float(track.is_inlier.mean()),
            is_changed,
            is_verified,
        )

    def _read_resampled_image(self, keyframe_id: int, working_camera: WorkingCamera) -> Bytes:
        """Return a keyframe's image as `working_camera` would have taken it."""
        image, view = self._store.read_image(keyframe_id), self._store.views[keyframe_id]
        target = working_camera.working_view
        assert view.camera is not None and target.camera is not None
        if replace(working_camera, view=target, camera=target.camera).is_valid_for(view):
            return image
        if view.camera not in self._resampling_maps:
            target_xy = np.indices(target.size[::-1])[::-1].reshape(2, -1).T
            xy = np.nan_to_num(view.camera.distort(target.camera.undistort(target_xy)), nan=-1.0)
            self._resampling_maps[view.camera] = xy.reshape(*target.size[::-1], 2).astype(
                np.float32
            )
        x, y = np.moveaxis(self._resampling_maps[view.camera], 2, 0)
        return np.asarray(cv2.remap(image, x, y, cv2.INTER_LINEAR))

    def _get_cached_features(self, keyframe_id: int) -> dict[int, Features]:
        """Return the dictionary in which the matcher keeps a keyframe's features."""
        self._features[keyframe_id] = self._features.pop(keyframe_id, {})
        if len(self._features) > _CACHED_KEYFRAME_COUNT:
            del self._features[next(iter(self._features))]
        return self._features[keyframe_id]

    def _create_local_map(
        self, query: PlaceQuery, image: Bytes, points: Array, scene_depth: float
    ) -> LocalMap:
        """Return a local map with one keyframe at the origin, which hosts `points` in order."""
        working_camera, calibration = (
            query.working_camera,
            _ConstantCalibration(query.ray_correction),
        )
        local_map = LocalMap(
            self._config,
            working_camera,
            calibration,
            CameraMask(working_camera.size),
            query.pyramid,
        )
        local_map.add_keyframe(
            working_camera.build_pyramid(image),
            np.eye(4),
            UNKNOWN_ANGULAR_VELOCITY,
            np.zeros(RAY_CORRECTION_SIZE),
        )
        local_map.typical_inverse_depth, local_map.latest_noise_px = (
            1 / scene_depth,
            _INITIAL_NOISE_PX,
        )
        points = points[: len(local_map.landmarks)]
        landmarks = np.zeros(len(points), LANDMARK_DTYPE)
        landmarks["x"], landmarks["y"] = points["ray"].T
        landmarks["measured_x"], landmarks["measured_y"] = points["measured_ray"].T
        landmarks["inverse_depth"] = landmarks["latest_inverse_depth"] = points["inverse_depth"]
        landmarks["variance"] = points["inverse_depth_variance"]
        landmarks["quality_score"], landmarks["inlier_count"] = 1, 2
        surface = np.column_stack([landmarks[name] for name in ("x", "y", "inverse_depth")])
        radius = _SLOPE_RADIUS_CELLS * local_map.cell_px / working_camera.focal_px
        fit_surface_slopes(
            landmarks, np.arange(len(points)), surface[np.argsort(surface[:, 1])], radius
        )
        local_map.add_landmarks(0, landmarks)
        return local_map


def _estimate_scale(
    query: PlaceQuery, rays: Array, inverse_depths: Floats, radius: float, is_metric: bool
) -> float:
    """Return the keyframe's units per unit of `query`; NaN if their depths are inconsistent.

    Each of the keyframe's landmarks, at `rays` and `inverse_depths` in the query, is compared with
    the query's nearest own landmark within `radius`. If `is_metric`, the scale must be 1.
    """
    distances, nearest = query.ray_tree.query(rays)
    is_paired = (distances < radius) & (inverse_depths > 0)
    if np.count_nonzero(is_paired) < _MIN_DEPTH_PAIR_COUNT:
        return np.nan
    log_ratios = -np.log(inverse_depths[is_paired] * query.positions[nearest[is_paired], 2])
    log_scale = 0.0 if is_metric else np.median(log_ratios)
    is_consistent = np.median(np.abs(log_ratios - log_scale)) < _MAX_LOG_DEPTH_ERROR
    return float(np.exp(log_scale)) if is_consistent else np.nan
