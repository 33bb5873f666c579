"""Camera pose estimation from observations of landmarks with uncertain depths.

Each landmark's depth is marginalised under its own variance, so a landmark of unknown depth
constrains the pose only across its epipolar line, and a distant one only the rotation.
"""

from typing import NamedTuple

import numpy as np

from corr_ros.core import simd_float
from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.core.linear import solve_positive_definite
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.frontend.ray_correction import Lanes
from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.odometry.block_tables import (
    allocate_blocks,
    compute_gram_matrix,
    count_blocks,
    load_column,
    store_column,
)
from corr_ros.odometry.residuals import (
    CAMERA_STATE_SIZE,
    COLUMN_COUNT,
    DEPTH_COLUMN,
    DEPTH_INFORMATION,
    DIRECTION,
    HOST_POSITION,
    INPUT_COLUMN_COUNT,
    INVERSE_DEPTH,
    OUTLIER_THRESHOLD,
    PRIOR_INVERSE_DEPTH,
    RESIDUAL_COLUMN,
    ROLLING_SHUTTER_COLUMN,
    WEIGHT,
    apply_camera_step,
    clear_observations,
    compute_robust_weight,
    linearise_observations,
    set_observation,
)

_HYPOTHESIS_COUNT, _SAMPLE_SIZE = 20, 4
# Stratified samples of the rows, which are ordered from the top of the image down. Every second
# sample excludes the bottom, where the robot's body may be visible.
_SAMPLE_FRACTIONS = (
    np.random.default_rng(0).random((_HYPOTHESIS_COUNT, _SAMPLE_SIZE)) + np.arange(_SAMPLE_SIZE)
) / _SAMPLE_SIZE
_SAMPLE_FRACTIONS[::2] *= 0.6
COARSE_NOISE_PX = 1.0
_MAX_LINEAR_DEPTH_FRACTION = 0.1
_STATE_COLUMNS = np.arange(CAMERA_STATE_SIZE)
# Result columns after the input's: the squared Mahalanobis distance, the best-fitting inverse
# depth, and the (9,) gradient by the pose and the rolling-shutter rotation.
SQUARED_ERROR, FITTED_INVERSE_DEPTH, GRADIENT = range(INPUT_COLUMN_COUNT, INPUT_COLUMN_COUNT + 3)
_TABLE_COLUMN_COUNT = GRADIENT + CAMERA_STATE_SIZE


class PoseProblem(NamedTuple):
    """The observations and priors of one pose fit. The origin is the initial pose estimate."""

    table: Float32s  # from `build_observation_table`; a fit writes its result columns
    row_count: int
    position_information: float  # of the prior that the position is the origin
    prior_ray_correction: Floats
    rolling_shutter_information: float

    def get_column(self, column: int) -> Float32s:
        return self.table[:, column].ravel()[: self.row_count]


class CameraState(NamedTuple):
    pose: Floats
    ray_correction: Floats


@compile_fast_kernel
def build_observation_table(
    landmarks: Array, observations: Array, rows: Array, weights: Floats, host_poses: Floats
) -> Float32s:
    """Return the table of the (N,) `rows` of `landmarks` and `observations`, with N `weights`."""
    table = allocate_blocks(count_blocks(len(rows)), _TABLE_COLUMN_COUNT)
    for i in range(len(table) * FLOAT_LANE_COUNT):
        row = rows[min(i, len(rows) - 1)]
        landmark, block, lane = landmarks[row], i // FLOAT_LANE_COUNT, i % FLOAT_LANE_COUNT
        set_observation(table, i, observations[row], weights[i] if i < len(rows) else 0.0)
        for axis in range(3):
            m = host_poses[landmark.host, axis]
            table[block, DIRECTION + axis, lane] = m[0] * landmark.x + m[1] * landmark.y + m[2]
            table[block, HOST_POSITION + axis, lane] = m[3]
        table[block, INVERSE_DEPTH, lane] = landmark.latest_inverse_depth
        table[block, PRIOR_INVERSE_DEPTH, lane] = landmark.inverse_depth
        table[block, DEPTH_INFORMATION, lane] = 1 / landmark.variance
    return table


@compile_borrowing_kernel
def _fit_depths(
    table: Float32s,
    block: int,
    state: CameraState,
    noise_px: float,
    rows: Float32s,
    first_row: int,
) -> tuple[int, Lanes]:
    """Linearise `block` into `rows`, with residuals at the best depths, and store its results.

    Return the count of rows, and the information of those depths.
    """
    inverse_depth, zero = load_column(table, block, INVERSE_DEPTH), simd_float.splat(0)
    prior_mean = load_column(table, block, PRIOR_INVERSE_DEPTH)
    prior_information = load_column(table, block, DEPTH_INFORMATION)
    row_count, information, step = 0, zero, zero
    for attempt in range(2):  # the position Jacobian is valid only near its depth
        row_count = linearise_observations(
            state.pose, state.ray_correction, None, table, block, inverse_depth, noise_px, rows,
            first_row,
        )  # fmt: skip
        information, gradient = prior_information, (inverse_depth - prior_mean) * prior_information
        for row in range(first_row, first_row + row_count):
            jacobian = load_column(rows, row, DEPTH_COLUMN)
            information = information + jacobian * jacobian
            gradient = gradient + jacobian * load_column(rows, row, RESIDUAL_COLUMN)
        step = zero - gradient / information
        should_relinearise = simd_float.is_greater(
            simd_float.absolute(step),
            _MAX_LINEAR_DEPTH_FRACTION * simd_float.absolute(inverse_depth),
        ) * simd_float.is_greater(step * step * information, zero + OUTLIER_THRESHOLD)
        if attempt or not simd_float.sum_lanes(should_relinearise):
            break
        inverse_depth = inverse_depth + should_relinearise * simd_float.maximum(
            step, zero - inverse_depth
        )
    inverse_depth = inverse_depth + step
    offset, negative_part = inverse_depth - prior_mean, simd_float.minimum(inverse_depth, zero)
    error = offset * offset * prior_information + negative_part * negative_part * information
    for k in range(row_count):
        residual = load_column(rows, first_row + k, RESIDUAL_COLUMN)
        residual = residual + step * load_column(rows, first_row + k, DEPTH_COLUMN)
        store_column(rows, first_row + k, RESIDUAL_COLUMN, residual)
        error = error + residual * residual if k < 2 else error
    store_column(table, block, SQUARED_ERROR, error)
    store_column(table, block, FITTED_INVERSE_DEPTH, inverse_depth)
    return row_count, information


@compile_fast_kernel
def _build_normal_equations(
    problem: PoseProblem, state: CameraState, noise_px: float, tolerance: float, rows: Float32s
) -> tuple[Floats, Floats]:
    """Return the information and gradient. `tolerance` scales the robust loss."""
    table, start, stop, zero = problem.table, 0, 0, simd_float.splat(0)
    for block in range(len(table)):
        row_count, depth_information = _fit_depths(table, block, state, noise_px, rows, stop)
        start, stop = stop, stop + row_count
        weight = load_column(table, block, WEIGHT) * compute_robust_weight(
            load_column(table, block, SQUARED_ERROR) * (1 / tolerance)
        )
        # Scaling the rows along the depth Jacobian's direction is equivalent to a Schur complement.
        sqrt_weight, prior = simd_float.sqrt(weight), load_column(table, block, DEPTH_INFORMATION)
        scale = 1 / (depth_information + simd_float.sqrt(depth_information * prior))
        for column in range(CAMERA_STATE_SIZE):
            product = depth_product = zero
            for row in range(start, stop):
                jacobian = load_column(rows, row, column)
                product = product + jacobian * load_column(rows, row, RESIDUAL_COLUMN)
                depth_product = depth_product + jacobian * load_column(rows, row, DEPTH_COLUMN)
            store_column(table, block, GRADIENT + column, weight * product)
            for row in range(start, stop):
                component = scale * depth_product * load_column(rows, row, DEPTH_COLUMN)
                jacobian = load_column(rows, row, column) - component
                store_column(rows, row, column, sqrt_weight * jacobian)
    information = np.empty((CAMERA_STATE_SIZE, CAMERA_STATE_SIZE))
    compute_gram_matrix(rows[:stop], _STATE_COLUMNS, information)
    gradient = np.empty(CAMERA_STATE_SIZE)
    for column in range(CAMERA_STATE_SIZE):
        total = zero
        for block in range(len(table)):
            total = total + load_column(table, block, GRADIENT + column)
        gradient[column] = simd_float.sum_lanes(total)
    for k in range(3):
        information[k, k] += problem.position_information
        gradient[k] += problem.position_information * state.pose[k, 3]
        information[k + 3, k + 3] += 1.0
        index, weight_k = ROLLING_SHUTTER_COLUMN + k, problem.rolling_shutter_information
        information[index, index] += weight_k
        gradient[index] += weight_k * (state.ray_correction[k] - problem.prior_ray_correction[k])
    return information, gradient


@compile_fast_kernel
def refine_pose(
    problem: PoseProblem, state: CameraState, noise_px: float, tolerance: float, max_iterations: int
) -> Floats:
    """Optimise `state` in place.

    Return the (9, 9) information matrix and fill the result columns, both as before the last step.
    """
    rows = allocate_blocks(3 * len(problem.table), COLUMN_COUNT)
    step, iteration_count = np.empty(CAMERA_STATE_SIZE), 0
    while True:
        information, gradient = _build_normal_equations(problem, state, noise_px, tolerance, rows)
        for k in range(CAMERA_STATE_SIZE):
            step[k] = -gradient[k]
        solve_positive_definite(information.copy(), step)
        apply_camera_step(state.pose, state.ray_correction, step)
        cost_decrease, iteration_count = 0.0, iteration_count + 1
        for k in range(CAMERA_STATE_SIZE):
            cost_decrease -= step[k] * gradient[k]
        if cost_decrease < 0.3 or iteration_count == max_iterations:
            return information


@compile_fast_kernel
def _compute_robust_cost(problem: PoseProblem, state: CameraState, noise_px: float) -> float:
    """Return the cost of `state`, and fill the errors and depths of the result columns."""
    table, rows, cost = problem.table, allocate_blocks(3, COLUMN_COUNT), 0.0
    for block in range(len(table)):
        _fit_depths(table, block, state, noise_px, rows, 0)
        for lane in range(FLOAT_LANE_COUNT):
            error = table[block, SQUARED_ERROR, lane]
            cost += table[block, WEIGHT, lane] * np.log(
                np.float32(1 + (error if error < OUTLIER_THRESHOLD else OUTLIER_THRESHOLD))
            )
    return cost


@compile_fast_kernel
def _select_rows(problem: PoseProblem, fractions: Floats) -> PoseProblem:
    """Return the problem of at most 16 rows, which lie at `fractions` of the row count."""
    table = problem.table[:1].copy()
    clear_observations(table, 0)
    for i in range(len(fractions)):
        row = int(fractions[i] * problem.row_count)
        for column in range(INPUT_COLUMN_COUNT):
            table[0, column, i] = problem.table[
                row // FLOAT_LANE_COUNT, column, row % FLOAT_LANE_COUNT
            ]
    _, _, position_information, ray_correction, shutter_information = problem
    return PoseProblem(
        table, len(fractions), position_information, ray_correction, shutter_information
    )


@compile_fast_kernel
def select_best_hypothesis(problem: PoseProblem, noise_px: float) -> CameraState:
    """Return the refined initial pose, or the best refined pose fitted to a sample of four rows.

    The two are compared at the actual `noise_px`: at the coarse noise level, a distant background
    would also fit a pose that follows a near object. The result columns are those of that level.
    """
    sampled_state, min_cost = CameraState(np.eye(4), problem.prior_ray_correction.copy()), np.inf
    intermediate_noise_px = np.sqrt(noise_px * COARSE_NOISE_PX)
    for i in range(_HYPOTHESIS_COUNT):
        state = CameraState(np.eye(4), problem.prior_ray_correction.copy())
        refine_pose(_select_rows(problem, _SAMPLE_FRACTIONS[i]), state, COARSE_NOISE_PX, 1e6, 3)
        cost = _compute_robust_cost(problem, state, intermediate_noise_px)
        if cost < min_cost:
            sampled_state, min_cost = state, cost
    best_state, min_cost = sampled_state, np.inf
    for state in (CameraState(np.eye(4), problem.prior_ray_correction.copy()), sampled_state):
        for scale_px in (COARSE_NOISE_PX, intermediate_noise_px, noise_px):
            refine_pose(problem, state, scale_px, 1.0, 2)
        cost = _compute_robust_cost(problem, state, noise_px)
        if cost < min_cost:
            best_state, min_cost = state, cost
    _compute_robust_cost(problem, best_state, COARSE_NOISE_PX)
    return best_state
