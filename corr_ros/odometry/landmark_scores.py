"""The reliability of each landmark, from its history of inliers and misses."""

import numpy as np

from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.frontend.record_dtypes import Record
from corr_ros.geometry.arrays import Array, Bools, Floats

INITIAL_QUALITY_SCORE = 3
_MAX_QUALITY_SCORE = 10
_MIN_ESTABLISHED_INLIER_COUNT = 5
_NEW_LANDMARK_PROBABILITY = 0.02
_MIN_VERIFIED_COUNT, _MIN_VERIFIED_FRACTION = 20, 0.15


@compile_borrowing_kernel
def _compute_static_probability(landmark: Record, verified_count: int, count: int) -> float:
    """Return the weight of `landmark` among `count`, of which `verified_count` have been inliers.

    A new landmark may be on a moving object, so verified ones dominate if there are enough.
    """
    if landmark.inlier_count:
        return 0.5 if landmark.inlier_count == 1 else 1.0
    has_enough = verified_count >= max(_MIN_VERIFIED_COUNT, _MIN_VERIFIED_FRACTION * count)
    return _NEW_LANDMARK_PROBABILITY if has_enough else 0.5


@compile_fast_kernel
def compute_fit_weights(landmarks: Array, rows: Array) -> Floats:
    """Return the (N,) weights in a pose fit of `landmarks[rows]`."""
    weights, verified_count = np.empty(len(rows)), 0
    for row in rows:
        verified_count += landmarks[row].inlier_count > 0
    for i in range(len(rows)):
        landmark = landmarks[rows[i]]
        probability = _compute_static_probability(landmark, verified_count, len(rows))
        weights[i] = probability / 2 if landmark.miss_count else probability
    return weights


@compile_fast_kernel
def score_track(landmarks: Array, is_inlier: Bools, is_scored: Bools) -> tuple[float, float]:
    """Return the `support` and `weighted_inlier_count` of a tracking result."""
    verified_count = 0
    for i in range(len(landmarks)):
        verified_count += landmarks[i].inlier_count > 0
    total = inlier_total = scored_total = scored_inlier_total = weighted_count = 0.0
    for i in range(len(landmarks)):
        probability = _compute_static_probability(landmarks[i], verified_count, len(landmarks))
        reliability = probability / ((1 + landmarks[i].miss_count) * (1 + landmarks[i].miss_count))
        total += reliability
        inlier_total += reliability * is_inlier[i]
        if is_scored[i]:
            scored_total += reliability
            scored_inlier_total += reliability * is_inlier[i]
            weighted_count += probability * is_inlier[i]
    return min(inlier_total / total, scored_inlier_total / scored_total), weighted_count


@compile_fast_kernel
def update_landmark_scores(
    landmarks: Array, indices: Array, is_inlier: Bools, inverse_depths: Floats, frame_number: int
) -> None:
    """Raise the quality scores of the inliers among `landmarks[indices]`, and lower the others'."""
    for row in range(len(indices)):
        landmark = landmarks[indices[row]]
        if is_inlier[row]:
            landmark.quality_score = min(landmark.quality_score + 1, _MAX_QUALITY_SCORE)
            landmark.inlier_count += 1
            landmark.miss_count, landmark.last_inlier_frame = 0, frame_number
            landmark.latest_inverse_depth = inverse_depths[row]
        else:  # an established landmark is probably only occluded
            min_score = int(landmark.inlier_count >= _MIN_ESTABLISHED_INLIER_COUNT)
            landmark.quality_score = max(landmark.quality_score - 2, min_score)
            landmark.miss_count += 1
