"""Bundle adjustment of the newest keyframes, their landmarks' inverse depths and the intrinsics.

The state has nine parameters per free keyframe, followed by the self-calibration parameters.
"""

from typing import NamedTuple

import numpy as np

from corr_ros.core import simd_float
from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.core.linear import solve_positive_definite
from corr_ros.core.simd_float import FLOAT_LANE_COUNT
from corr_ros.frontend.ray_correction import FOCAL_SCALE_INDEX, compute_true_ray
from corr_ros.geometry.arrays import Array, Float32s, Floats
from corr_ros.odometry.block_tables import (
    allocate_blocks,
    compute_gram_matrix,
    load_column,
    store_column,
)
from corr_ros.odometry.residuals import (
    CAMERA_STATE_SIZE,
    COLUMN_COUNT,
    DEPTH_COLUMN,
    DEPTH_INFORMATION,
    DIRECTION,
    HOST_MEASURED_RAY,
    HOST_POSITION,
    HOST_RAY,
    INPUT_COLUMN_COUNT,
    INTRINSICS_COLUMN,
    INVERSE_DEPTH,
    OUTLIER_THRESHOLD,
    RESIDUAL_COLUMN,
    ROLLING_SHUTTER_COLUMN,
    WEIGHT,
    apply_camera_step,
    clear_observations,
    compute_robust_weight,
    linearise_observations,
    set_observation,
)
from corr_ros.odometry.self_calibration import CALIBRATION_PARAMETER_COUNT

_MAX_ITERATIONS = 6
_CONVERGENCE_THRESHOLD = 0.4  # decrease of the squared Mahalanobis cost, per landmark
_DAMPING = 1e-5  # exceeds rounding errors in unobservable directions, such as monocular scale


class BundleProblem(NamedTuple):
    landmarks: Array
    observations: Array  # (keyframes, landmarks)
    poses: Floats  # (keyframes, 4, 4)
    ray_corrections: Floats
    noise_px: Floats


@compile_borrowing_kernel
def _map_columns(camera_offset: int, host_offset: int, size: int, column_map: Array) -> int:
    """Fill `column_map` with (observation column, index in a system of `size`, sign) rows.

    A negative offset marks a fixed keyframe, which has no columns. Return the row count.
    """
    count = 0
    for column in range(DEPTH_COLUMN):
        if column == RESIDUAL_COLUMN:
            index = size - 1
        elif column >= INTRINSICS_COLUMN:
            index = size - 1 - CALIBRATION_PARAMETER_COUNT + column - INTRINSICS_COLUMN
        elif column >= CAMERA_STATE_SIZE:  # the host's rolling-shutter rotation
            index = host_offset + column - 3 if host_offset >= 0 else -1
        else:
            index = camera_offset + column if camera_offset >= 0 else -1
        if index >= 0:
            column_map[count, 0], column_map[count, 1], column_map[count, 2] = column, index, 1
            count += 1
        if host_offset >= 0 and column < ROLLING_SHUTTER_COLUMN:
            column_map[count, 0], column_map[count, 1] = column, host_offset + column
            column_map[count, 2] = -1
            count += 1
    return count


@compile_borrowing_kernel
def _load_landmarks(
    problem: BundleProblem, indices: Array, inputs: Float32s, couplings: Float32s
) -> None:
    """Fill `inputs` with one host's landmarks, and `couplings` with their priors' gradients."""
    host = problem.landmarks[indices[0, 0]].host
    pose, ray_correction = problem.poses[host], problem.ray_corrections[host]
    for block in range(len(indices)):
        for column in range(couplings.shape[1]):
            store_column(couplings, block, column, simd_float.splat(0))
        for lane in range(FLOAT_LANE_COUNT):
            index = indices[block, lane]
            landmark = problem.landmarks[index if index >= 0 else indices[0, 0]]
            inputs[block, HOST_MEASURED_RAY, lane] = landmark.measured_x
            inputs[block, HOST_MEASURED_RAY + 1, lane] = landmark.measured_y
            inputs[block, INVERSE_DEPTH, lane] = landmark.inverse_depth
            inputs[block, DEPTH_INFORMATION, lane] = 1 / landmark.prior_variance
            offset = landmark.inverse_depth - landmark.prior_inverse_depth
            couplings[block, -1, lane] = offset / landmark.prior_variance if index >= 0 else 0.0
        x, y = compute_true_ray(
            ray_correction,
            load_column(inputs, block, HOST_MEASURED_RAY),
            load_column(inputs, block, HOST_MEASURED_RAY + 1),
        )
        store_column(inputs, block, HOST_RAY, x)
        store_column(inputs, block, HOST_RAY + 1, y)
        for axis in range(3):
            direction = pose[axis, 0] * x + pose[axis, 1] * y + pose[axis, 2]
            store_column(inputs, block, DIRECTION + axis, direction)
            store_column(inputs, block, HOST_POSITION + axis, simd_float.splat(pose[axis, 3]))


@compile_borrowing_kernel
def _linearise_keyframe_pair(
    problem: BundleProblem,
    observer: int,
    indices: Array,
    tolerance: float,
    column_map: Array,
    tables: tuple[Float32s, Float32s, Float32s],
) -> int:
    """Linearise the observations of one host's landmarks in the keyframe `observer`.

    `tables` are the landmarks' inputs and couplings, to which the observations are added, and the
    weighted rows. Return the block count of the rows.
    """
    (inputs, couplings, rows), landmarks, start, stop = tables, problem.landmarks, 0, 0
    host_pose, bit = problem.poses[landmarks[indices[0, 0]].host], 1 << observer
    for block in range(len(indices)):
        clear_observations(inputs, block)
        for lane in range(FLOAT_LANE_COUNT):
            index = indices[block, lane]
            if index >= 0 and landmarks[index].observer_mask & bit:
                observation = problem.observations[observer, index]
                set_observation(inputs, block * FLOAT_LANE_COUNT + lane, observation, 1.0)
        is_observed = load_column(inputs, block, WEIGHT)
        if not simd_float.sum_lanes(is_observed):
            continue
        start = stop
        stop += linearise_observations(
            problem.poses[observer], problem.ray_corrections[observer], host_pose, inputs, block,
            load_column(inputs, block, INVERSE_DEPTH), problem.noise_px[observer], rows, start,
        )  # fmt: skip
        x = load_column(rows, start, RESIDUAL_COLUMN)
        y = load_column(rows, start + 1, RESIDUAL_COLUMN)
        squared_error = (x * x + y * y) * (1 / tolerance)
        outliers = simd_float.compare_greater_equal(
            is_observed * squared_error, simd_float.splat(OUTLIER_THRESHOLD)
        )
        for lane in range(FLOAT_LANE_COUNT if outliers and tolerance == 1 else 0):
            if outliers >> lane & 1:
                landmarks[indices[block, lane]].observer_mask &= ~bit
        sqrt_weight = is_observed * simd_float.sqrt(compute_robust_weight(squared_error))
        for row in range(start, stop):
            for column in range(column_map[0, 0], COLUMN_COUNT):
                store_column(rows, row, column, sqrt_weight * load_column(rows, row, column))
            jacobian = load_column(rows, row, DEPTH_COLUMN)
            information = load_column(inputs, block, DEPTH_INFORMATION) + jacobian * jacobian
            store_column(inputs, block, DEPTH_INFORMATION, information)
            for j in range(len(column_map)):
                product = jacobian * load_column(rows, row, column_map[j, 0])
                index, sign = column_map[j, 1], np.float32(column_map[j, 2])
                coupling = load_column(couplings, block, index) + sign * product
                store_column(couplings, block, index, coupling)
    return stop


@compile_fast_kernel
def _add_host_landmarks(
    problem: BundleProblem,
    indices: Array,
    state_offsets: Array,
    tolerance: float,
    couplings: Float32s,
    system: Floats,
) -> None:
    """Add one host's landmarks to the normal equations `system`, with their depths eliminated.

    Update each landmark's variance. Fill `couplings` with the cross terms between the inverse
    depths and the state, then the gradient, all multiplied by those depths' standard deviations.
    """
    landmarks, size, width = problem.landmarks, len(system), max(len(system), COLUMN_COUNT)
    inputs = allocate_blocks(len(indices), INPUT_COLUMN_COUNT)
    rows, products = allocate_blocks(3 * len(indices), COLUMN_COUNT), np.empty((width, width))
    map_buffer = np.empty((DEPTH_COLUMN + ROLLING_SHUTTER_COLUMN, 3), np.int64)
    columns, is_coupled, observer_mask = np.empty(width, np.int64), np.zeros(size, np.bool_), 0
    _load_landmarks(problem, indices, inputs, couplings)
    for index in indices.ravel():
        observer_mask |= landmarks[index].observer_mask if index >= 0 else 0
    host_offset = state_offsets[landmarks[indices[0, 0]].host]
    for k in range(len(state_offsets)):
        if not observer_mask >> k & 1:
            continue
        column_map = map_buffer[: _map_columns(state_offsets[k], host_offset, size, map_buffer)]
        row_count = _linearise_keyframe_pair(
            problem, k, indices, tolerance, column_map, (inputs, couplings, rows)
        )
        count = 0
        for i in range(len(column_map)):
            if i == 0 or column_map[i, 0] != column_map[i - 1, 0]:
                columns[count], count = column_map[i, 0], count + 1
        compute_gram_matrix(rows[:row_count], columns[:count], products)
        for i in range(len(column_map)):
            column, index, sign = column_map[i, 0], column_map[i, 1], column_map[i, 2]
            is_coupled[index] = True
            for j in range(len(column_map)):
                product = sign * column_map[j, 2] * products[column, column_map[j, 0]]
                system[index, column_map[j, 1]] += product
    count, is_coupled[-1] = 0, True
    for i in range(size):
        columns[count], count = i, count + is_coupled[i]
    for block in range(len(indices)):
        depth_std = 1 / simd_float.sqrt(load_column(inputs, block, DEPTH_INFORMATION))
        for i in columns[:count]:
            store_column(couplings, block, i, depth_std * load_column(couplings, block, i))
        for lane in range(FLOAT_LANE_COUNT):
            if indices[block, lane] >= 0:
                landmark = landmarks[indices[block, lane]]
                landmark.variance = 1 / inputs[block, DEPTH_INFORMATION, lane]
    compute_gram_matrix(couplings, columns[:count], products)  # the Schur complement
    for i in columns[:count]:
        for j in columns[:count]:
            system[i, j] -= products[i, j]


@compile_fast_kernel
def _update_depths(landmarks: Array, indices: Array, couplings: Float32s, step: Floats) -> None:
    """Back-substitute the state's `step` into the inverse depths of the landmarks `indices`."""
    for block in range(len(indices)):
        gradient = load_column(couplings, block, len(step))
        for i in range(len(step)):
            gradient = gradient + step[i] * load_column(couplings, block, i)
        store_column(couplings, block, len(step), gradient)
        for lane in range(FLOAT_LANE_COUNT):
            if indices[block, lane] >= 0:
                landmark = landmarks[indices[block, lane]]
                landmark.inverse_depth -= couplings[block, -1, lane] * np.sqrt(landmark.variance)
                landmark.latest_inverse_depth = landmark.inverse_depth


def adjust_bundle(
    problem: BundleProblem,
    landmark_indices: Array,
    free_slots: Array,
    prior: Floats,
    is_established: bool = False,
) -> tuple[Floats, float]:
    """Optimise the keyframes `free_slots` and landmarks `landmark_indices` of `problem` in place.

    Outlier observations are removed. `prior` (S, S + 1) is the information matrix of the state,
    with the gradient of its cost as the last column. Return the step of the self-calibration
    parameters and the marginal information of the last one, the readout time.

    Unless the map `is_established`, a first iteration with a wider loss removes no observation.
    """
    hosts = problem.landmarks["host"][landmark_indices]
    # A block contains landmarks of one host, preferably with the same observers. -1 pads it.
    order = np.lexsort((problem.landmarks["observer_mask"][landmark_indices], hosts))
    counts = np.bincount(hosts)
    bounds = np.zeros(len(counts) + 1, np.int64)
    bounds[1:] = (-(-counts // FLOAT_LANE_COUNT)).cumsum()
    offsets = FLOAT_LANE_COUNT * bounds[:-1] - counts.cumsum() + counts
    indices = np.full((bounds[-1], FLOAT_LANE_COUNT), -1)
    indices.put(np.arange(len(order)) + offsets.repeat(counts), landmark_indices.take(order))
    return _minimise_cost(problem, indices, bounds, free_slots, prior, is_established)


@compile_fast_kernel
def _minimise_cost(
    problem: BundleProblem,
    indices: Array,
    host_bounds: Array,
    free_slots: Array,
    prior: Floats,
    is_established: bool,
) -> tuple[Floats, float]:
    """Iterate Gauss-Newton. `host_bounds` delimit each host's blocks of `indices` (B, 16)."""
    size, state_offsets = len(prior), np.full(len(problem.poses), -1)
    calibration_offset = size - CALIBRATION_PARAMETER_COUNT
    for i in range(len(free_slots)):
        state_offsets[free_slots[i]] = CAMERA_STATE_SIZE * i
    couplings, system = allocate_blocks(len(indices), size + 1), np.empty((size + 1, size + 1))
    step, total_step = np.empty(size), np.zeros(size)
    for iteration in range(_MAX_ITERATIONS):
        tolerance, system[:] = 1.0 if iteration or is_established else 4.0, 0.0
        for host in range(len(host_bounds) - 1):
            blocks = slice(host_bounds[host], host_bounds[host + 1])
            if blocks.stop > blocks.start:
                _add_host_landmarks(
                    problem, indices[blocks], state_offsets, tolerance, couplings[blocks], system
                )
        for i in range(size):
            system[i, i] *= 1 + _DAMPING
            system[i, size] += prior[i, size]
            for j in range(size):
                system[i, j] += prior[i, j]
                system[i, size] += prior[i, j] * total_step[j]
            step[i] = -system[i, size]
        solve_positive_definite(system, step)
        cost_decrease = 0.0
        for i in range(size):
            total_step[i] += step[i]
            cost_decrease -= step[i] * system[i, size]
        for i in range(len(free_slots)):
            apply_camera_step(
                problem.poses[free_slots[i]],
                problem.ray_corrections[free_slots[i]],
                step[CAMERA_STATE_SIZE * i :],
            )
        for k in range(len(state_offsets)):
            for j in range(RESIDUAL_COLUMN - INTRINSICS_COLUMN):
                problem.ray_corrections[k, FOCAL_SCALE_INDEX + j] += step[calibration_offset + j]
        _update_depths(problem.landmarks, indices, couplings, step)
        if tolerance == 1 and cost_decrease < _CONVERGENCE_THRESHOLD * indices.size:
            break
    return total_step[calibration_offset:], system[size - 1, size - 1]
