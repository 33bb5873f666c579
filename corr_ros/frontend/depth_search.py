"""Inverse depth measurement, by epipolar search in a second image or from a depth image."""

import numpy as np

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.frontend.patch_tracking import (
    compute_depth_jacobian,
    predict_patch,
    track_patch,
    transfer_ray,
)
from corr_ros.frontend.projection_table import ProjectionTable, project_ray
from corr_ros.frontend.ray_correction import predict_measured_ray
from corr_ros.frontend.record_dtypes import OBSERVATION_DTYPE, Record
from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.matching.patch_alignment import allocate_scratch, correlate_along_path
from corr_ros.matching.stacked_pyramid import StackedPyramid

_SEARCH_LEVEL = 1
_STEP_PX = 2.5
_MAX_STEP_COUNT = 256
_MIN_SECOND_PEAK_COST_RATIO = 1.6  # of the second-best peak's cost to the best peak's
_NOISE_PX = 0.1
_EPIPOLAR_TOLERANCE_PX = 1.0  # allows for calibration errors
_DEPTH_SAMPLE_RADIUS_PX = 3


@compile_fast_kernel
def _sample_epipolar_curve(
    projection_table: ProjectionTable,
    b_from_a: Floats,
    ray_correction: Floats,
    point: Record,
    min_inverse_depth: float,
    max_inverse_depth: float,
    curve_samples: Floats,
) -> int:
    """Fill `curve_samples` with (u, v, unset, inverse depth) inside image b.

    Return the row count.
    """
    count, inverse_depth, focal_px = 0, min_inverse_depth, 0.0
    for _ in range(len(curve_samples)):
        x, y, z = transfer_ray(b_from_a, point.x, point.y, inverse_depth)
        (u, v), (focal_px, _, _, _) = project_ray(
            projection_table, *predict_measured_ray(ray_correction, x, y)
        )
        flow_x, flow_y = compute_depth_jacobian(b_from_a, x, y, z)
        if inverse_depth > max_inverse_depth or np.isnan(x) or (count and np.isnan(u)):
            break
        if np.isnan(u):
            inverse_depth += (max_inverse_depth - min_inverse_depth) / 32
            continue
        curve_samples[count, 0], curve_samples[count, 1], curve_samples[count, 3] = (
            u,
            v,
            inverse_depth,
        )
        count += 1
        inverse_depth += _STEP_PX / (focal_px * np.sqrt(flow_x**2 + flow_y**2) + 1e-9)
    return count


@compile_fast_kernel
def _find_unique_peak(curve_samples: Floats) -> int:
    """Return the index of the highest correlation, or -1 if a second peak is similarly high."""
    best_index, second_best_correlation = 0, -1.0
    for i in range(len(curve_samples)):
        if curve_samples[i, 2] > curve_samples[best_index, 2]:
            best_index = i
    for i in range(len(curve_samples)):
        is_peak = curve_samples[i, 2] >= max(
            curve_samples[max(i - 1, 0), 2], curve_samples[min(i + 1, len(curve_samples) - 1), 2]
        )
        if is_peak and abs(i - best_index) > 1:
            second_best_correlation = max(second_best_correlation, curve_samples[i, 2])
    return (
        best_index
        if 1.02 - second_best_correlation
        > _MIN_SECOND_PEAK_COST_RATIO * (1.02 - curve_samples[best_index, 2])
        else -1
    )


@compile_fast_kernel
def search_depths(
    points: Array,
    inverse_depth_ranges: Floats,
    a: tuple[StackedPyramid, ProjectionTable],
    b: tuple[StackedPyramid, ProjectionTable],
    b_from_a: Floats,
    ray_correction_b: Floats,
) -> Array:
    """Return (N,) observations in image `b` of the landmarks `points` (N,) of image `a`.

    Each is searched for within its row (min, max) of `inverse_depth_ranges` (N, 2); an empty range
    refines its single value. The results' `inverse_depth` and `depth_weight` refer to camera a.
    """
    observations, scratch = np.zeros(len(points), OBSERVATION_DTYPE), allocate_scratch()
    curve_samples = np.empty((_MAX_STEP_COUNT, 4))
    for i in range(len(points)):
        point, observation, inverse_depth = points[i], observations[i], inverse_depth_ranges[i, 0]
        if inverse_depth_ranges[i, 1] > inverse_depth:
            count = _sample_epipolar_curve(
                b[1],
                b_from_a,
                ray_correction_b,
                point,
                inverse_depth,
                inverse_depth_ranges[i, 1],
                curve_samples,
            )
            if count == 0:
                continue
            initial_inverse_depth = min(
                max(point.latest_inverse_depth, curve_samples[0, 3]), curve_samples[count - 1, 3]
            )
            xy_a, _, warp, _, _ = predict_patch(
                a[1], b[1], b_from_a, ray_correction_b, point, initial_inverse_depth
            )
            correlate_along_path(
                a[0], b[0], xy_a, curve_samples[:count], warp, _SEARCH_LEVEL, scratch
            )
            peak_index = _find_unique_peak(curve_samples[:count])
            if peak_index < 0:
                continue
            inverse_depth = curve_samples[peak_index, 3]
        prediction = predict_patch(a[1], b[1], b_from_a, ray_correction_b, point, inverse_depth)
        track_patch(a[0], b[0], prediction, _SEARCH_LEVEL, scratch, observation)
        if observation.correlation > 0:
            _triangulate_observation(b_from_a, ray_correction_b, point, inverse_depth, observation)
    return observations


@compile_fast_kernel
def _triangulate_observation(
    b_from_a: Floats,
    ray_correction_b: Floats,
    point: Record,
    inverse_depth: float,
    observation: Record,
) -> None:
    """Fit the inverse depth of `observation` near `inverse_depth`; invalidate it if none fits."""
    x, y, z = transfer_ray(b_from_a, point.x, point.y, inverse_depth)
    fx, fy = compute_depth_jacobian(b_from_a, x, y, z)
    x, y = predict_measured_ray(ray_correction_b, x, y)
    dx, dy = observation.x - x, observation.y - y
    noise_variance = (_NOISE_PX * observation.pixel_size) ** 2
    xx, yy = observation.xx + noise_variance, observation.yy + noise_variance
    wx, wy = yy * fx - observation.xy * fy, xx * fy - observation.xy * fx
    information = wx * fx + wy * fy + 1e-30
    epipolar_error = (dx * fy - dy * fx) ** 2
    max_epipolar_error = 9 * information + (
        _EPIPOLAR_TOLERANCE_PX * observation.pixel_size
    ) ** 2 * (fx * fx + fy * fy)
    observation.inverse_depth = inverse_depth + (wx * dx + wy * dy) / information
    observation.depth_weight = np.sqrt(information / (xx * yy - observation.xy**2))
    if (
        epipolar_error > max_epipolar_error
        or observation.inverse_depth * observation.depth_weight < -5
    ):
        observation.correlation = observation.depth_weight = 0.0


@compile_fast_kernel
def sample_depth_image(
    observations: Array, depth_m: Float32s, scale_factor: float, depth_std_m: float
) -> None:
    """Set the inverse depths of `observations` (N,) from the depth image `depth_m` (H, W).

    `scale_factor` is the size of `depth_m` relative to the observations' image, and `depth_std_m`
    the noise at 1 m. At a depth edge the nearer surface is used, because the patch follows its
    outline, with a lower weight.
    """
    height, width = depth_m.shape
    radius_px = max(int(_DEPTH_SAMPLE_RADIUS_PX * scale_factor), 1)
    for i in range(len(observations)):
        observation = observations[i]
        column, row = (
            int((observation.u + 0.5) * scale_factor),
            int((observation.v + 0.5) * scale_factor),
        )
        count, total, nearest, farthest = 0, 0.0, 0.0, np.inf
        for y in (row - radius_px, row, row + radius_px):
            for x in (column - radius_px, column, column + radius_px):
                if 0 <= x < width and 0 <= y < height and 0.01 < depth_m[y, x] < 1e4:
                    value = 1 / depth_m[y, x]
                    count, total = count + 1, total + value
                    nearest, farthest = max(nearest, value), min(farthest, value)
        observation.depth_weight = 0.0
        if count >= 5:
            is_edge = nearest - farthest > 0.1 * nearest
            observation.inverse_depth = nearest if is_edge else total / count
            sampling_std = (nearest - farthest) * (0.5 if is_edge else 0.25)
            observation.depth_weight = 1 / (
                depth_std_m * (0.4 + 0.6 * observation.inverse_depth) + sampling_std
            )
