"""Detection of a monocular map that has converged to a false solution of its first two views."""

from collections.abc import Callable

import numpy as np

from corr_ros.core.types import Failure, Matches, Motion, TwoViewPose
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import compute_rotation_angle_rad, invert_pose
from corr_ros.odometry.local_map import LocalMap
from corr_ros.odometry.planes import MIN_PLANE_INLIER_FRACTION, PlaneNormalEstimator, fit_plane
from corr_ros.odometry.tracker import TrackingResult, stack_pixels

_ROTATION_MESSAGE = (
    "the map has diverged: its rotation contradicts the homography of the plane in view"
)
_DIRECTION_MESSAGE = "the map has diverged: its translation contradicts the epipolar geometry"
_INITIAL_KEYFRAME_COUNT = 8  # are always checked
_MIN_NOISE_PX = 0.7  # of a track, from which later keyframes are checked
_MIN_MATCH_COUNT = 60  # fewer lie in a strip of the image, which determines no homography
_MIN_PLANE_BASELINE, _MIN_POSE_BASELINE = 0.08, 0.04  # relative to the scene's depth
_MIN_DIRECTION_COSINE = 0.6  # a rolling shutter turns a two-view direction by up to 25 degrees


def check_divergence(
    local_map: LocalMap,
    track: TrackingResult,
    normal_estimator: PlaneNormalEstimator,
    estimate_pose: Callable[[Matches, Floats | None], TwoViewPose | Failure],
) -> str:
    """Return an error message if the newest keyframe, made from `track`, contradicts the images.

    The reference is the homography or, in a new map, the two-view pose from an older keyframe.
    """
    is_new_map = len(local_map.active_slots) <= _INITIAL_KEYFRAME_COUNT
    if track.noise_px < _MIN_NOISE_PX and not is_new_map:
        return ""
    host, matches, newest_from_host = _match_oldest_host(local_map, track)
    plane = fit_plane(matches)
    if plane is not None and plane.inliers.mean() >= MIN_PLANE_INLIER_FRACTION:
        solution = normal_estimator.estimate_pose(
            local_map.keyframes[host], plane, track.angular_velocity.rate_rad_s
        )
        if solution is not None and plane.relative_baseline >= _MIN_PLANE_BASELINE:
            # The false solution mistakes most of the baseline for a rotation.
            error_rad = compute_rotation_angle_rad(
                newest_from_host[:3, :3].T @ solution.b_from_a[:3, :3]
            )
            return _ROTATION_MESSAGE if error_rad > plane.relative_baseline / 2 else ""
    if not is_new_map:
        return ""
    baseline = np.linalg.norm(newest_from_host[:3, 3])
    if baseline * local_map.typical_inverse_depth < _MIN_POSE_BASELINE:
        return ""
    pose = estimate_pose(matches, None)
    if isinstance(pose, Failure) or pose.motion is not Motion.GENERAL:
        return ""
    cosine = newest_from_host[:3, 3] @ pose.b_from_a[:3, 3] / baseline
    return _DIRECTION_MESSAGE if cosine < _MIN_DIRECTION_COSINE else ""


def _match_oldest_host(local_map: LocalMap, track: TrackingResult) -> tuple[int, Matches, Floats]:
    """Return the oldest keyframe that hosts enough observed landmarks, or else the newest.

    Also return their matches, and the (4, 4) transform from it to the newest keyframe.
    """
    is_observed, newest = track.observations["correlation"] > 0, local_map.active_slots[-1]
    landmarks = local_map.landmarks.take(track.landmark_indices[is_observed])
    counts = np.bincount(landmarks["host"], minlength=len(local_map.poses))
    host = next(
        (slot for slot in local_map.active_slots if counts[slot] >= _MIN_MATCH_COUNT), newest
    )
    is_hosted, view = landmarks["host"] == host, local_map.working_camera.working_view
    assert view.camera is not None
    rays = np.column_stack([landmarks["measured_x"], landmarks["measured_y"]])[is_hosted]
    xy = stack_pixels(track.observations)[is_observed][is_hosted]
    matches = Matches.from_points(view, view, view.camera.distort(rays), xy)
    return host, matches, invert_pose(local_map.poses[newest]) @ local_map.poses[host]
