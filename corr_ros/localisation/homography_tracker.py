"""Frame-to-frame homographies at camera rate, from a keyframe's corners tracked by optical flow."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from corr_ros.core.images import downscale_image, get_image_size
from corr_ros.geometry.arrays import Array, Bytes, Floats
from corr_ros.geometry.warps import apply_homography, compute_resize_homography, get_image_corners
from corr_ros.localisation.ground_view import compute_corner_regression
from corr_ros.localisation.pose_filter import FrameMotion

ImageMatchFunction = Callable[
    [Bytes, Bytes], Floats | None
]  # two images to b_from_a, by descriptors

_MAX_SIDE_PX = 320
_MAX_CORNER_COUNT = 120
_MIN_INLIERS = 16
_MIN_CORRELATION = 0.35
_KEYFRAME_MOTION_FRACTION = 0.15  # of the longer side
_MIN_KEYFRAME_INLIER_FRACTION = 0.6  # parallax reduces it as the baseline grows
_MIN_PARALLAX_MOTION_PX = 8
_DRIFT_FRACTION = 0.004  # of the motion: relief, and an imperfect calibration
_WIDE_BASELINE_DRIFT_FRACTION = 0.03
_MIN_CELL_CORRELATION = 0.2  # in three quarters of the cells
_CELL_PX = 12  # of the half-size image
_MIN_CELL_VARIANCE = 9.0  # of its Laplacian; below that lies sensor noise


class _CornerTracks(NamedTuple):
    newest_from_keyframe: Floats
    covariance: Floats  # (8, 8) of the image corners
    inlier_xy: Array  # (N, 2) in the keyframe
    inlier_fraction: float


class HomographyTracker:
    """Each frame is compared with a keyframe, so that hovering adds no drift."""

    def __init__(self, image: Bytes, match_images: ImageMatchFunction) -> None:
        self._match_images, self._size = match_images, get_image_size(image)
        self._newest_image, self._downscaled_image = image, downscale_image(image, _MAX_SIDE_PX)
        self._downscaled_from_image = compute_resize_homography(
            self._size, get_image_size(self._downscaled_image)
        )
        self._velocity: Floats = np.eye(3)
        self.set_keyframe()

    def set_keyframe(self) -> None:
        """Make the newest frame the keyframe."""
        self._keyframe_image, self._newest_from_keyframe = self._newest_image, np.eye(3)
        self._keyframe_high_pass = _filter_high_pass(self._downscaled_image)
        points = cv2.goodFeaturesToTrack(
            self._downscaled_image, _MAX_CORNER_COUNT, 0.003, 14, blockSize=5
        )
        self._points = np.zeros((0, 2), np.float32) if points is None else points.reshape(-1, 2)
        self.is_keyframe_due = False

    def track_image(self, image: Bytes, may_match: bool = True) -> FrameMotion | None:
        """Return the motion from the keyframe to `image` (H, W).

        If optical flow fails and `may_match`, descriptors are matched.
        After None, call `set_keyframe`.
        """
        self._newest_image, self._downscaled_image = image, downscale_image(image, _MAX_SIDE_PX)
        previous, is_wide_baseline = self._newest_from_keyframe, False
        flow_result = self._track_corners(self._velocity @ previous)
        if flow_result is None and not np.array_equal(self._velocity, np.eye(3)):
            flow_result = self._track_corners(previous)
        if (
            flow_result is None
            and may_match
            and self._has_keyframe_texture()
            and (matched_homography := self._match_images(self._keyframe_image, image)) is not None
        ):
            initial_homography = (
                self._downscaled_from_image
                @ matched_homography
                @ np.linalg.inv(self._downscaled_from_image)
            )
            flow_result, is_wide_baseline = self._track_corners(initial_homography), True
        if flow_result is None:
            self._velocity = np.eye(3)
            return None
        newest_from_keyframe, covariance, inlier_xy, inlier_fraction = flow_result
        corners = get_image_corners(get_image_size(self._downscaled_image))
        motion_px = np.hypot(*(apply_homography(newest_from_keyframe, corners) - corners).T).mean()
        self.is_keyframe_due = is_wide_baseline or motion_px > _KEYFRAME_MOTION_FRACTION * max(
            self._downscaled_image.shape
        )
        self.is_keyframe_due |= (
            inlier_fraction < _MIN_KEYFRAME_INLIER_FRACTION and motion_px > _MIN_PARALLAX_MOTION_PX
        )
        is_wide_baseline |= motion_px > 2 * _KEYFRAME_MOTION_FRACTION * max(
            self._downscaled_image.shape
        )
        if is_wide_baseline and not self._is_overlap_consistent(newest_from_keyframe):
            self._velocity = np.eye(3)
            return None
        self._newest_from_keyframe = newest_from_keyframe
        self._velocity = newest_from_keyframe @ np.linalg.inv(previous)
        drift_px = 0.03 + motion_px * (
            _WIDE_BASELINE_DRIFT_FRACTION if is_wide_baseline else _DRIFT_FRACTION
        )
        covariance = (covariance + drift_px**2 * np.eye(8)) / self._downscaled_from_image[0, 0] ** 2
        matrix = (
            np.linalg.inv(self._downscaled_from_image)
            @ self._newest_from_keyframe
            @ self._downscaled_from_image
        )
        inlier_xy = apply_homography(np.linalg.inv(self._downscaled_from_image), inlier_xy)
        return FrameMotion(matrix, covariance, bool(is_wide_baseline), inlier_xy)

    def _has_keyframe_texture(self) -> bool:
        """Without texture `_is_overlap_consistent` fails, so descriptor matching is skipped."""
        band = _filter_band(self._keyframe_high_pass)
        return bool(_average_cells(band * band).max() > _MIN_CELL_VARIANCE)

    def _is_overlap_consistent(self, newest_from_keyframe: Floats) -> bool:
        """Return whether most of the overlap correlates, and not only one duplicated object."""
        a, b = map(
            _filter_band,
            (
                self._keyframe_high_pass,
                _warp_to_keyframe(_filter_high_pass(self._downscaled_image), newest_from_keyframe),
            ),
        )
        ab, aa, bb, coverage = map(
            _average_cells, (a * b, a * a, b * b, (b != 0).astype(np.float32))
        )
        is_textured = (coverage > 0.7) & (np.minimum(aa, bb) > _MIN_CELL_VARIANCE)
        correlations = ab[is_textured] / np.sqrt(aa * bb)[is_textured]
        return bool(len(correlations) and np.quantile(correlations, 0.25) > _MIN_CELL_CORRELATION)

    def _track_corners(self, initial_homography: Floats) -> _CornerTracks | None:
        """Track the keyframe's corners into the newest frame, from `initial_homography`."""
        size = get_image_size(self._downscaled_image)
        predicted_xy = apply_homography(initial_homography, self._points)
        points = self._points[((predicted_xy > 4) & (predicted_xy < np.subtract(size, 5))).all(1)]
        if len(points) < _MIN_INLIERS:
            return None
        high_pass = _filter_high_pass(self._downscaled_image)
        tracked_points, status, _ = cv2.calcOpticalFlowPyrLK(
            self._keyframe_high_pass,
            _warp_to_keyframe(high_pass, initial_homography),
            points,
            None,
            winSize=(13, 13),
            maxLevel=3,
        )
        points, tracked_points = points[status.ravel() > 0], tracked_points[status.ravel() > 0]
        if len(points) < _MIN_INLIERS:
            return None
        step, inlier_mask = cv2.findHomography(
            points, tracked_points, cv2.RANSAC, 1.0, maxIters=200
        )
        if step is None or inlier_mask.sum() < max(_MIN_INLIERS, 0.3 * len(points)):
            return None
        homography = initial_homography @ step
        if (
            _compute_correlation(self._keyframe_high_pass, _warp_to_keyframe(high_pass, homography))
            < _MIN_CORRELATION
        ):
            return None  # noise on textureless water, which would appear stationary
        points, tracked_points = (
            points[inlier_mask.ravel() > 0],
            tracked_points[inlier_mask.ravel() > 0],
        )
        variance = float(np.square(apply_homography(step, points) - tracked_points).mean()) + 1e-3
        regression = compute_corner_regression(size, points)
        covariance = 4 * variance * regression @ regression.T
        return _CornerTracks(
            homography / homography[2, 2], covariance, points, float(inlier_mask.mean())
        )


def _filter_high_pass(image: Bytes) -> Array:
    """Remove low-frequency shading, which changes with the exposure and is fixed to the lens."""
    return cv2.addWeighted(image, 1.5, cv2.blur(image, (31, 31)), -1.5, 128)


def _warp_to_keyframe(high_pass: Array, newest_from_keyframe: Array) -> Array:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(
        high_pass, newest_from_keyframe, get_image_size(high_pass), None, flags, 0, (128,)
    )


def _filter_band(image: Array) -> Array:
    return cv2.Laplacian(cv2.pyrDown(image), cv2.CV_32F)


def _average_cells(image: Array) -> Array:
    cell_counts = max(image.shape[1] // _CELL_PX, 1), max(image.shape[0] // _CELL_PX, 1)
    return cv2.resize(image, cell_counts, interpolation=cv2.INTER_AREA)


def _compute_correlation(a: Array, b: Array) -> float:
    x, y = (_filter_band(image).ravel() for image in (a, b))
    x = x * (y != 0)
    return float((x * y).sum() / (np.sqrt((x * x).sum() * (y * y).sum()) + 1e-6))
