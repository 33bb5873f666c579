"""Landmark tracking, by aligning the host's patch after warping it to the predicted pose."""

import numpy as np

from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.frontend.projection_table import ProjectionTable, project_ray
from corr_ros.frontend.ray_correction import predict_measured_ray
from corr_ros.frontend.record_dtypes import OBSERVATION_DTYPE, Record
from corr_ros.geometry.arrays import Array, Bytes, Floats
from corr_ros.matching.patch_alignment import Affine, Point, align_patch, allocate_scratch
from corr_ros.matching.stacked_pyramid import LEVEL_COUNT, StackedPyramid

_MIN_CORRELATION = 0.8
_INDEPENDENT_PIXEL_COUNT = 20.0  # effective number of independent residuals in a patch
_BORDER_PX = 4.0
_LANDMARKS_PER_CELL = 2
_MAX_SCALE_CHANGE = 3.0


@compile_borrowing_kernel
def transfer_ray(
    b_from_a: Floats, x: float, y: float, inverse_depth: float
) -> tuple[float, float, float]:
    """Return the ray in b of the point at ray (`x`, `y`) and `inverse_depth` in a, and z_b / z_a.

    The ray is NaN if the point is behind camera b.
    """
    m = b_from_a
    z = m[2, 0] * x + m[2, 1] * y + m[2, 2] + m[2, 3] * inverse_depth
    scale = 1 / z if z > 1e-3 else np.nan
    return (
        scale * (m[0, 0] * x + m[0, 1] * y + m[0, 2] + m[0, 3] * inverse_depth),
        scale * (m[1, 0] * x + m[1, 1] * y + m[1, 2] + m[1, 3] * inverse_depth),
        z,
    )


@compile_borrowing_kernel
def compute_depth_jacobian(b_from_a: Floats, x: float, y: float, z: float) -> Point:
    """Return the derivative by inverse depth of the ray, given `transfer_ray`'s (`x`, `y`, `z`)."""
    return (b_from_a[0, 3] - x * b_from_a[2, 3]) / z, (b_from_a[1, 3] - y * b_from_a[2, 3]) / z


@compile_borrowing_kernel
def _multiply_2x2(m: Affine, n: Affine) -> Affine:
    return (
        m[0] * n[0] + m[1] * n[2],
        m[0] * n[1] + m[1] * n[3],
        m[2] * n[0] + m[3] * n[2],
        m[2] * n[1] + m[3] * n[3],
    )


@compile_borrowing_kernel
def _invert_2x2(m: Affine) -> Affine:
    scale = 1 / (m[0] * m[3] - m[1] * m[2])
    return scale * m[3], -scale * m[1], -scale * m[2], scale * m[0]


@compile_borrowing_kernel
def predict_patch(
    projection_table_a: ProjectionTable,
    projection_table_b: ProjectionTable,
    b_from_a: Floats,
    ray_correction_b: Floats,
    landmark: Record,
    inverse_depth: float,
) -> tuple[Point, Point, Affine, Point, Affine]:
    """Predict the patch of `landmark`, hosted in a at `inverse_depth`, in image b.

    Return its pixels in a and b, the affine warp between the patches, its ray in b, and the
    Jacobian of that ray by the pixel.
    """
    m = b_from_a
    x, y, z = transfer_ray(m, landmark.x, landmark.y, inverse_depth)
    flow_x, flow_y = compute_depth_jacobian(m, x, y, z)
    ray_from_ray = (
        (m[0, 0] - x * m[2, 0]) / z + flow_x * landmark.slope_x,
        (m[0, 1] - x * m[2, 1]) / z + flow_x * landmark.slope_y,
        (m[1, 0] - y * m[2, 0]) / z + flow_y * landmark.slope_x,
        (m[1, 1] - y * m[2, 1]) / z + flow_y * landmark.slope_y,
    )
    x, y = predict_measured_ray(ray_correction_b, x, y)
    xy_a, pixel_jacobian_a = project_ray(
        projection_table_a, landmark.measured_x, landmark.measured_y
    )
    xy_b, pixel_jacobian_b = project_ray(projection_table_b, x, y)
    warp = _multiply_2x2(
        pixel_jacobian_b, _multiply_2x2(ray_from_ray, _invert_2x2(pixel_jacobian_a))
    )
    return xy_a, xy_b, warp, (x, y), _invert_2x2(pixel_jacobian_b)


@compile_fast_kernel
def track_patch(
    pyramid_a: StackedPyramid,
    pyramid_b: StackedPyramid,
    prediction: tuple[Point, Point, Affine, Point, Affine],
    level: int,
    scratch: Array,
    observation: Record,
) -> None:
    """Align the patch of `prediction` from pyramid `level` down, and fill `observation`.

    The mapping from pixels to rays is linearised at the prediction.
    """
    xy_a, xy_b, warp, ray, (a, b, c, d) = prediction
    observation.correlation = 0.0
    if np.isnan(xy_a[0] + xy_b[0]):
        return
    u, v, correlation, uu, uv, vv = align_patch(
        pyramid_a, pyramid_b, xy_a, xy_b, warp, level, _MIN_CORRELATION, scratch
    )
    if correlation > 0:
        du, dv = u - xy_b[0], v - xy_b[1]
        observation.u, observation.v, observation.correlation = u, v, correlation
        observation.x, observation.y = ray[0] + a * du + b * dv, ray[1] + c * du + d * dv
        xx, xy, _, yy = _multiply_2x2(_multiply_2x2((a, b, c, d), (uu, uv, uv, vv)), (a, c, b, d))
        variance_scale = 1 / _INDEPENDENT_PIXEL_COUNT
        observation.xx, observation.xy, observation.yy = (
            variance_scale * xx,
            variance_scale * xy,
            variance_scale * yy,
        )
        observation.pixel_size = np.sqrt(abs(a * d - b * c))


@compile_fast_kernel
def select_landmarks(
    landmarks: Array,
    indices: Array,
    camera_from_hosts: Floats,
    projection_table: ProjectionTable,
    cell_px: int,
) -> Array:
    """Return those `indices` of `landmarks` that have the highest priority in their grid cell.

    `camera_from_hosts` (K, 4, 4) has one transform per keyframe slot.
    """
    column_count = int(projection_table.width) // cell_px + 1
    slot_count = _LANDMARKS_PER_CELL * column_count * (int(projection_table.height) // cell_px + 1)
    selected_indices, priorities = np.full(slot_count, -1), np.zeros(slot_count)
    for i in indices:
        landmark = landmarks[i]
        if landmark.quality_score <= 0:
            continue
        x, y, z = transfer_ray(
            camera_from_hosts[landmark.host], landmark.x, landmark.y, landmark.latest_inverse_depth
        )
        (u, v), _ = project_ray(projection_table, x, y)
        is_inside = (
            _BORDER_PX < u < projection_table.width - 1 - _BORDER_PX
            and _BORDER_PX < v < projection_table.height - 1 - _BORDER_PX
        )
        if not (is_inside and 1 / _MAX_SCALE_CHANGE < z < _MAX_SCALE_CHANGE):
            continue
        first_slot = _LANDMARKS_PER_CELL * (int(v) // cell_px * column_count + int(u) // cell_px)
        index, priority = i, landmark.quality_score / (1.0 + landmark.miss_count)
        for slot in range(first_slot, first_slot + _LANDMARKS_PER_CELL):
            if priority > priorities[slot]:
                selected_indices[slot], index = index, selected_indices[slot]
                priorities[slot], priority = priority, priorities[slot]
    count = 0
    for index in selected_indices:
        selected_indices[count], count = index, count + (index >= 0)
    return selected_indices[:count]


@compile_fast_kernel
def track_landmarks(
    landmarks: Array,
    pyramid_stacks: Bytes,
    camera_from_hosts: Floats,
    projection_table: ProjectionTable,
    ray_correction: Floats,
    pyramid: StackedPyramid,
    first_level: int,
) -> Array:
    """Return (N,) observations of `landmarks` (N,) in `pyramid`, aligned from `first_level`.

    A landmark with an uncertain depth starts at a coarser level.
    """
    observations, scratch = np.zeros(len(landmarks), OBSERVATION_DTYPE), allocate_scratch()
    for i in range(len(landmarks)):
        landmark = landmarks[i]
        pose = camera_from_hosts[landmark.host]
        prediction = predict_patch(
            projection_table,
            projection_table,
            pose,
            ray_correction,
            landmark,
            landmark.latest_inverse_depth,
        )
        flow_x, flow_y = compute_depth_jacobian(pose, prediction[3][0], prediction[3][1], 1.0)
        position_std_px = np.sqrt(landmark.variance * (flow_x**2 + flow_y**2)) / abs(
            prediction[4][0]
        )
        level = first_level
        while level < LEVEL_COUNT - 1 and position_std_px > 1 << level:
            level += 1
        track_patch(
            (pyramid_stacks[landmark.host], pyramid[1]),
            pyramid,
            prediction,
            level,
            scratch,
            observations[i],
        )
    return observations
