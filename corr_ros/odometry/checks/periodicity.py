"""The translations under which a keyframe's dominant plane repeats, as a tiled floor does."""

import cv2
import numpy as np

from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, get_level_image
from corr_ros.odometry.local_map import LocalMap

_MIN_LANDMARK_COUNT, _MAX_LANDMARK_COUNT = 20, 200
_PLANE_TOLERANCE = 0.05  # of a landmark's inverse depth
_MIN_PLANE_FRACTION = 0.5
_TRIMMED_FRACTION = 0.03  # of the plane's points, at each edge of the rectified image
_IMAGE_SIZE, _MAX_LAG = 128, 64  # in pixels of the rectified image
_NODE_SPACING = 8  # the lens model is evaluated on a grid of this spacing, and interpolated
_MIN_OVERLAP = 0.3
_MIN_CORRELATION = 0.4
_MIN_PEAK_PROMINENCE = 0.25  # over the trough towards zero lag; a straight edge has none
_MAX_PERIOD_COUNT = 24


def find_texture_periods(local_map: LocalMap, slot: int) -> Floats:
    """Return (N, 3) translations in the map's axes, shortest first, for the keyframe `slot`."""
    indices = local_map.find_observed_landmarks([slot])
    tracked_indices = indices[
        local_map.landmarks["inlier_count"][indices] > 0
    ]  # a new depth may be a period off
    indices = tracked_indices if len(tracked_indices) > len(indices) / 4 else indices
    landmarks = local_map.landmarks.take(indices[:: len(indices) // _MAX_LANDMARK_COUNT + 1])
    points = local_map.compute_homogeneous_points(
        landmarks.compress(local_map.has_known_depth(landmarks)), invert_pose(local_map.poses[slot])
    )
    points = points[(points[:, 2] > 0) & (points[:, 3] > 0)]
    patch = _fit_plane_patch(points[:, :3] / points[:, 3:])
    if patch is None:
        return np.zeros((0, 3))
    lags = _find_autocorrelation_peaks(*_rectify_plane(local_map, slot, patch))
    return np.asarray(lags @ (local_map.poses[slot, :3, :3] @ patch[:, :2]).T)


def _fit_plane_patch(points: Floats) -> Floats | None:
    """Return the (3, 3) map from rectified pixels to the plane that contains most `points`."""
    if len(points) < _MIN_LANDMARK_COUNT:
        return None
    weights = np.ones(len(points))
    for scale in (4, 2, 1, 1):
        weighted = points.T * weights
        totals = weighted.sum(axis=1, keepdims=True)
        plane = cv2.solve(weighted @ points, totals, flags=cv2.DECOMP_SVD)[1].ravel()
        errors = (points @ plane - 1) / _PLANE_TOLERANCE
        weights = 1 / (1 + (errors / scale) ** 2) ** 2
    inliers = points[np.abs(errors) < 1]
    if len(inliers) < max(_MIN_PLANE_FRACTION * len(points), _MIN_LANDMARK_COUNT):
        return None
    axes = np.linalg.svd(plane[None])[2][1:]
    trimmed_count = round(_TRIMMED_FRACTION * len(inliers))
    low, high = np.sort(inliers @ axes.T, axis=0)[[trimmed_count, -1 - trimmed_count]]
    origin = plane / (plane @ plane) + low @ axes
    return np.column_stack([axes.T * (high - low) / _IMAGE_SIZE, origin])


def _rectify_plane(local_map: LocalMap, slot: int, patch: Floats) -> tuple[Float32s, Float32s]:
    """Return the high-pass filtered view of `patch` from above, and its mask of valid pixels."""
    camera, size = local_map.working_camera.working_view.camera, (_IMAGE_SIZE, _IMAGE_SIZE)
    assert camera is not None
    count = _IMAGE_SIZE // _NODE_SPACING
    grid = (np.indices((count, count))[::-1].reshape(2, -1).T + 0.5) * _NODE_SPACING
    points = grid @ patch[:, :2].T + patch[:, 2]
    depths = np.where(points[:, 2:] > 0, points[:, 2:], np.nan)
    nodes = np.nan_to_num(camera.distort(points[:, :2] / depths), nan=-1e4).reshape(count, count, 2)
    spacing_px = np.median(np.linalg.norm(np.diff(nodes, axis=1), axis=2)) / _NODE_SPACING
    level = int(np.clip(np.log2(max(spacing_px, 1)), 0, LEVEL_COUNT - 1))
    source = get_level_image(local_map.get_pyramid(slot), level).astype(np.float32)
    source -= cv2.blur(source, (9, 9))
    xy = cv2.resize((nodes / (1 << level)).astype(np.float32), size)
    x, y = xy.reshape(1, -1, 2).transpose(2, 0, 1)  # one row, or OpenCV's threads would busy-wait
    image = cv2.remap(source, x, y, cv2.INTER_LINEAR).reshape(size)
    margin = _NODE_SPACING // 2  # cv2.resize does not extrapolate beyond the outer nodes
    image = np.asarray(image[margin:-margin, margin:-margin], np.float32)
    return image, (image != 0).astype(np.float32)


def _compute_autocorrelation(image: Float32s) -> Array:
    """Zero lag lies at (_MAX_LAG, _MAX_LAG)."""
    padded = np.zeros((_IMAGE_SIZE + _MAX_LAG,) * 2, np.float32)
    padded[: len(image), : len(image)] = image
    spectrum = cv2.dft(padded)
    power = cv2.mulSpectrums(spectrum, spectrum, 0, conjB=True)
    sums = cv2.idft(power, flags=cv2.DFT_REAL_OUTPUT | cv2.DFT_SCALE)
    return np.roll(sums, (_MAX_LAG, _MAX_LAG), (0, 1))[: 2 * _MAX_LAG + 1, : 2 * _MAX_LAG + 1]


def _find_autocorrelation_peaks(image: Float32s, mask: Float32s) -> Floats:
    """Return (N, 2) sub-pixel lags, shortest first, at which `image` resembles itself."""
    sums = _compute_autocorrelation(image)
    sums /= sums[_MAX_LAG, _MAX_LAG] + 1e-6
    is_peak = (sums > _MIN_CORRELATION * _MIN_OVERLAP) & (sums == cv2.dilate(sums, np.ones((3, 3))))
    is_peak[_MAX_LAG, _MAX_LAG] = False
    y, x = np.add(np.nonzero(is_peak[1:-1, 1:-1]), 1)
    if not len(x):
        return np.zeros((0, 2))
    overlaps = _compute_autocorrelation(mask) / mask.sum()
    correlations = sums / np.maximum(overlaps, _MIN_OVERLAP)
    lags, peaks = np.column_stack([x, y]) - _MAX_LAG, correlations[y, x]
    path = np.rint(np.multiply.outer(np.linspace(0, 1, 24), lags)).astype(np.intp) + _MAX_LAG
    troughs = correlations[path[..., 1], path[..., 0]].min(axis=0)
    is_period = (peaks > _MIN_CORRELATION) & (peaks - troughs > _MIN_PEAK_PROMINENCE)
    before, after = (np.array([sums[y, x + i], sums[y + i, x]]) for i in (-1, 1))
    refined = lags + ((after - before) / (2 * (2 * sums[y, x] - before - after) + 1e-9)).T
    refined = refined[is_period]
    return np.asarray(refined[np.argsort(np.hypot(*refined.T))[:_MAX_PERIOD_COUNT]])
