"""Observation residuals and their Jacobians, 16 at a time, for the pose fit and bundle adjustment.

Poses are relative to an origin near the cameras, so that single precision suffices. A pose step is
a translation and a rotation vector in the origin's axes, applied on the left. A step of the host
then has exactly the opposite effect to the same step of the camera.
"""

from corr_ros.core import simd_float
from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.frontend.ray_correction import (
    DEPTH_OFFSET_INDEX,
    IS_STEREO_INDEX,
    Lanes,
    compute_depth_gain,
    compute_ray_basis,
    compute_ray_offset,
)
from corr_ros.frontend.record_dtypes import Record
from corr_ros.geometry.arrays import Float32s, Floats
from corr_ros.odometry.block_tables import load_column, store_column

# Columns of a linearised residual: derivatives by the camera's pose (6) and rolling-shutter
# rotation (3), by the host's rolling-shutter rotation (3) and by the intrinsics (3); the residual;
# and its derivative by the inverse depth.
ROLLING_SHUTTER_COLUMN, CAMERA_STATE_SIZE, INTRINSICS_COLUMN = 6, 9, 12
RESIDUAL_COLUMN, DEPTH_COLUMN, COLUMN_COUNT = 15, 16, 17

# Columns of a table of observed landmarks. The first eight are the observation's.
_X, _Y, _XX, _XY, _YY, _PIXEL_SIZE, _MEASURED_INVERSE_DEPTH, _DEPTH_WEIGHT = range(8)
DIRECTION, HOST_POSITION = 8, 11  # (3,) each, in the origin's frame; the direction has depth 1
HOST_RAY, HOST_MEASURED_RAY = 14, 16  # (2,) each
INVERSE_DEPTH, PRIOR_INVERSE_DEPTH, DEPTH_INFORMATION, WEIGHT, INPUT_COLUMN_COUNT = range(18, 23)

OUTLIER_THRESHOLD = 20.0  # squared Mahalanobis distance
_CAUCHY_SQUARED_SCALE = 4.0  # squared Mahalanobis distance at which the weight is halved
_MIN_RELATIVE_DEPTH = 1e-3  # in the camera, relative to that in the host
_BEHIND_CAMERA_RESIDUAL = 1e6


@compile_borrowing_kernel
def set_observation(inputs: Float32s, row: int, observation: Record, weight: float) -> None:
    block, lane = row // FLOAT_LANE_COUNT, row % FLOAT_LANE_COUNT
    inputs[block, _X, lane], inputs[block, _Y, lane] = observation.x, observation.y
    inputs[block, _XX, lane], inputs[block, _YY, lane] = observation.xx, observation.yy
    inputs[block, _XY, lane] = observation.xy
    inputs[block, _PIXEL_SIZE, lane] = observation.pixel_size
    inputs[block, _MEASURED_INVERSE_DEPTH, lane] = observation.inverse_depth
    inputs[block, _DEPTH_WEIGHT, lane] = observation.depth_weight
    inputs[block, WEIGHT, lane] = weight


@compile_borrowing_kernel
def clear_observations(inputs: Float32s, block: int) -> None:
    """Give every row of `block` zero weight, and an observation whose residuals are finite."""
    for column in range(DIRECTION):
        store_column(inputs, block, column, simd_float.splat(column == _PIXEL_SIZE))
    store_column(inputs, block, WEIGHT, simd_float.splat(0))


@compile_borrowing_kernel
def compute_robust_weight(squared_error: Lanes) -> Lanes:
    """Return the Cauchy weight of `squared_error`, offset to be zero at `OUTLIER_THRESHOLD`."""
    weight = _CAUCHY_SQUARED_SCALE / (_CAUCHY_SQUARED_SCALE + squared_error)
    offset = _CAUCHY_SQUARED_SCALE / (_CAUCHY_SQUARED_SCALE + OUTLIER_THRESHOLD)
    return simd_float.maximum((weight - offset) * (1 / (1 - offset)), simd_float.splat(0))


@compile_borrowing_kernel
def _load_vector3(table: Float32s, block: int, column: int) -> tuple[Lanes, Lanes, Lanes]:
    return (
        load_column(table, block, column),
        load_column(table, block, column + 1),
        load_column(table, block, column + 2),
    )


@compile_borrowing_kernel
def _multiply_column(pose: Floats, column: int, x: Lanes, y: Lanes, z: Lanes) -> Lanes:
    return pose[0, column] * x + pose[1, column] * y + pose[2, column] * z


@compile_borrowing_kernel
def linearise_observations(
    pose: Floats,
    ray_correction: Floats,
    host_pose: Floats | None,
    inputs: Float32s,
    block: int,
    inverse_depth: Lanes,
    noise_px: float,
    rows: Float32s,
    first_row: int,
) -> int:
    """Write the whitened residuals and Jacobians of one `block` of `inputs` to the table `rows`.

    From `first_row` on, they fill a block for x, one for y, and one for the inverse depth if any is
    measured; return that count. An outlier depth is downweighted only in its own row. Without
    `host_pose`, the columns of the host's rolling shutter and of the intrinsics are omitted.
    """
    dx, dy, dz = _load_vector3(inputs, block, DIRECTION)
    hx, hy, hz = _load_vector3(inputs, block, HOST_POSITION)
    px, py, pz = dx + hx * inverse_depth, dy + hy * inverse_depth, dz + hz * inverse_depth
    bx, by, bz = hx - pose[0, 3], hy - pose[1, 3], hz - pose[2, 3]
    vx, vy, vz = dx + bx * inverse_depth, dy + by * inverse_depth, dz + bz * inverse_depth
    z, min_z = _multiply_column(pose, 2, vx, vy, vz), simd_float.splat(_MIN_RELATIVE_DEPTH)
    is_in_front = simd_float.is_greater(z, min_z)
    inverse_z = is_in_front / simd_float.maximum(z, min_z)
    x = _multiply_column(pose, 0, vx, vy, vz) * inverse_z
    y = _multiply_column(pose, 1, vx, vy, vz) * inverse_z
    observed_y, depth_in_camera = load_column(inputs, block, _Y), inverse_depth * inverse_z
    offset_x, offset_y = compute_ray_offset(ray_correction, x, y, observed_y)
    error_x = x + offset_x - load_column(inputs, block, _X)
    error_x = error_x + (1 - is_in_front) * _BEHIND_CAMERA_RESIDUAL
    error_y = y + offset_y - observed_y
    depth_error = (
        depth_in_camera * compute_depth_gain(ray_correction, x, y)
        + ray_correction[DEPTH_OFFSET_INDEX]
        - load_column(inputs, block, _MEASURED_INVERSE_DEPTH)
    )
    xx, xy, yy = _load_vector3(inputs, block, _XX)
    noise = noise_px * load_column(inputs, block, _PIXEL_SIZE)
    weight_x = 1 / simd_float.sqrt(xx + noise * noise)
    shear = xy * weight_x * weight_x
    weight_y = 1 / simd_float.sqrt(yy + noise * noise - shear * xy)
    weight_depth, zero = load_column(inputs, block, _DEPTH_WEIGHT), simd_float.splat(0)
    row_count = 3 if simd_float.sum_lanes(weight_depth) > 0 else 2
    basis_x, basis_y = compute_ray_basis(x, y, observed_y)
    for k in range(row_count):
        if k == 0:  # (a, b, c) is row k of the whitening matrix
            a, b, c = weight_x, zero, zero
        elif k == 1:
            a, b, c = zero - weight_y * shear, weight_y, zero
        else:
            deviation = depth_error * weight_depth
            robust_weight = _CAUCHY_SQUARED_SCALE / (_CAUCHY_SQUARED_SCALE + deviation * deviation)
            a, b, c = zero, zero, weight_depth * robust_weight
        row, ga, gb = first_row + k, inverse_z * a, inverse_z * b
        gc = zero - inverse_z * (a * x + b * y + c * depth_in_camera)
        gx = pose[0, 0] * ga + pose[0, 1] * gb + pose[0, 2] * gc  # by the point's position
        gy = pose[1, 0] * ga + pose[1, 1] * gb + pose[1, 2] * gc
        gz = pose[2, 0] * ga + pose[2, 1] * gb + pose[2, 2] * gc
        store_column(rows, row, 0, zero - inverse_depth * gx)
        store_column(rows, row, 1, zero - inverse_depth * gy)
        store_column(rows, row, 2, zero - inverse_depth * gz)
        store_column(rows, row, 3, gy * pz - gz * py)
        store_column(rows, row, 4, gz * px - gx * pz)
        store_column(rows, row, 5, gx * py - gy * px)
        store_column(rows, row, RESIDUAL_COLUMN, a * error_x + b * error_y + c * depth_error)
        store_column(rows, row, DEPTH_COLUMN, gx * bx + gy * by + gz * bz + c * inverse_z)
        for j in range(3):
            store_column(rows, row, ROLLING_SHUTTER_COLUMN + j, a * basis_x[j] + b * basis_y[j])
        if host_pose is None:
            continue
        host_basis_x, host_basis_y = compute_ray_basis(
            load_column(inputs, block, HOST_RAY),
            load_column(inputs, block, HOST_RAY + 1),
            load_column(inputs, block, HOST_MEASURED_RAY + 1),
        )
        by_host_x = _multiply_column(host_pose, 0, gx, gy, gz)
        by_host_y = _multiply_column(host_pose, 1, gx, gy, gz)
        disparity = c * depth_in_camera * ray_correction[IS_STEREO_INDEX]
        by_focal = a * basis_x[3] + b * basis_y[3] + disparity
        by_radial = a * basis_x[4] + b * basis_y[4] + disparity * (3 * x * x + y * y)
        camera_terms = zero, zero, zero, by_focal, by_radial
        for j in range(5):
            host_term = by_host_x * host_basis_x[j] + by_host_y * host_basis_y[j]
            store_column(rows, row, CAMERA_STATE_SIZE + j, camera_terms[j] - host_term)
        store_column(rows, row, INTRINSICS_COLUMN + 2, c)
    return row_count


@compile_fast_kernel
def apply_camera_step(pose: Floats, ray_correction: Floats, step: Floats) -> None:
    """Apply `step` (9,) to `pose` (4, 4) and `ray_correction` in place, by the Cayley transform."""
    a, b, c = step[3] / 2, step[4] / 2, step[5] / 2
    gain = 2 / (1 + a * a + b * b + c * c)
    for column in range(4):
        x, y, z = pose[0, column], pose[1, column], pose[2, column]
        p, q, r = b * z - c * y, c * x - a * z, a * y - b * x
        pose[0, column] = x + gain * (p + b * r - c * q)
        pose[1, column] = y + gain * (q + c * p - a * r)
        pose[2, column] = z + gain * (r + a * q - b * p)
    for k in range(3):
        pose[k, 3] += step[k]
        ray_correction[k] += step[ROLLING_SHUTTER_COLUMN + k]
