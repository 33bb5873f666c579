"""The reprojection errors of global bundle adjustment, with the landmarks eliminated.

A keyframe's state is its pose (6). With a rolling shutter it continues with the rotation during
the readout of one unit of ray y (3), and the time over which the camera translates meanwhile (1).
"""

from typing import NamedTuple

import numpy as np

from corr_ros.core.jit import compile_borrowing_kernel, compile_fast_kernel
from corr_ros.geometry.arrays import Array, Floats

POSE_SIZE, READOUT_COLUMN, ROLLING_SHUTTER_STATE_SIZE = 6, 9, 10

_CAUCHY_SQUARED = 4.0  # squared deviations at which an observation has half its weight


class Observations(NamedTuple):
    """Observations sorted by landmark, the host's first. Keyframe indices are local to them."""

    rays: Array  # (M, 3): x, y, and the measured y, which gives the time of exposure
    measurements: Array  # (M, 5): the whitening, the measured inverse depth and its weight
    keyframe_indices: Array  # (M,)
    starts: Array  # (L + 1,) the first observation of each landmark
    priors: Floats  # (L, 2): a weak prior on the inverse depth, and its information
    block_table: Array  # (K, K): the Hessian block of each pair of keyframes a <= b


class BundleState(NamedTuple):
    poses: Floats  # (K, 4, 4) `map_from_camera`
    inverse_poses: Floats
    velocities: Floats  # (K, 3) in the camera frame
    twists: Floats  # (K, 6) camera motion per unit of ray y that the rays are not corrected for
    inverse_depths: Floats  # (L,)


class ReducedSystem(NamedTuple):
    """The Schur complement for states of size S, and the terms of the back-substitution."""

    blocks: Floats  # (B, S, S)
    gradient: Floats  # (K, S)
    couplings: Floats  # (M, S) between an observer's state and the inverse depth
    depth_terms: Floats  # (L, 2) curvature and slope of the cost in each inverse depth
    observed_inverse_depths: Floats  # (M,) of the landmark in each observer


@compile_fast_kernel
def linearise_observations(
    observations: Observations, state: BundleState, system: ReducedSystem
) -> float:
    """Fill `system`, which must be zero, and return the robust cost."""
    keyframe_indices, starts, priors = observations[2:5]
    blocks, gradient, couplings, depth_terms, observed_inverse_depths = system
    cost, size, block_table = 0.0, gradient.shape[1], observations.block_table
    relative, columns = np.empty((3, 4)), np.empty((2, 3))
    jacobians = np.empty((2, 3, ROLLING_SHUTTER_STATE_SIZE))
    for landmark in range(len(priors)):
        first, inverse_depth = starts[landmark], state.inverse_depths[landmark]
        host, curvature = keyframe_indices[first], priors[landmark, 1]
        slope = curvature * (inverse_depth - priors[landmark, 0])
        for row in range(first, starts[landmark + 1]):
            row_cost, observed_inverse_depths[row] = _linearise_observation(
                observations, state, first, row, inverse_depth, relative, jacobians, columns
            )
            cost += row_cost
            for k in range(3):
                curvature += columns[0, k] ** 2
                slope += columns[0, k] * columns[1, k]
            if keyframe_indices[row] == host:
                continue
            for side_a in range(2):
                row_a = row if side_a == 0 else first
                index_a = keyframe_indices[row_a]
                for k in range(3):
                    for i in range(size):
                        couplings[row_a, i] += jacobians[side_a, k, i] * columns[0, k]
                        gradient[index_a, i] += jacobians[side_a, k, i] * columns[1, k]
                for side_b in range(2):
                    index_b = keyframe_indices[row] if side_b == 0 else host
                    if index_a <= index_b:
                        block = block_table[index_a, index_b]
                        for i in range(size):
                            a, b = jacobians[side_a, 0, i], jacobians[side_a, 1, i]
                            c = jacobians[side_a, 2, i]
                            for j in range(size):
                                blocks[block, i, j] += (
                                    a * jacobians[side_b, 0, j]
                                    + b * jacobians[side_b, 1, j]
                                    + c * jacobians[side_b, 2, j]
                                )
        depth_terms[landmark, 0], depth_terms[landmark, 1] = curvature, slope
        for row_a in range(first, starts[landmark + 1]):
            index_a = keyframe_indices[row_a]
            for i in range(size):
                gradient[index_a, i] -= couplings[row_a, i] * slope / curvature
            for row_b in range(first, starts[landmark + 1]):
                if index_a <= keyframe_indices[row_b]:
                    block = block_table[index_a, keyframe_indices[row_b]]
                    for i in range(size):
                        factor = couplings[row_a, i] / curvature
                        for j in range(size):
                            blocks[block, i, j] -= factor * couplings[row_b, j]
    return cost


@compile_borrowing_kernel
def _move_point(
    twists: Floats, index: int, factor: float, x: float, y: float, z: float, w: float
) -> tuple[float, float, float]:
    """Return the homogeneous point (x, y, z, w) under the small `factor` * `twists[index]`."""
    t = twists
    return (
        x + factor * (w * t[index, 0] + t[index, 4] * z - t[index, 5] * y),
        y + factor * (w * t[index, 1] + t[index, 5] * x - t[index, 3] * z),
        z + factor * (w * t[index, 2] + t[index, 3] * y - t[index, 4] * x),
    )


@compile_borrowing_kernel
def _linearise_observation(
    observations: Observations,
    state: BundleState,
    host_row: int,
    row: int,
    inverse_depth: float,
    m: Floats,
    jacobians: Floats,
    columns: Floats,
) -> tuple[float, float]:
    """Return the observation's cost, and the landmark's inverse depth in the observer.

    The errors in x, y and inverse depth are whitened and robustly weighted. `jacobians` (2, 3, 10)
    gets their derivatives by the observer's and the host's state, and `columns` (2, 3) those by
    the inverse depth, then the errors. `m` (3, 4) gets `observer_from_host`.
    """
    rays, measurements, keyframe_indices = observations[:3]
    observer, host = keyframe_indices[row], keyframe_indices[host_row]
    for i in range(3):
        for j in range(4):
            m[i, j] = 0.0
            for k in range(4):
                m[i, j] += state.inverse_poses[observer, i, k] * state.poses[host, k, j]
    host_x, host_y = float(rays[host_row, 0]), float(rays[host_row, 1])
    qx, qy, qz = _move_point(
        state.twists, host, float(rays[host_row, 2]), host_x, host_y, 1.0, inverse_depth
    )
    px = m[0, 0] * qx + m[0, 1] * qy + m[0, 2] * qz + m[0, 3] * inverse_depth
    py = m[1, 0] * qx + m[1, 1] * qy + m[1, 2] * qz + m[1, 3] * inverse_depth
    pz = m[2, 0] * qx + m[2, 1] * qy + m[2, 2] * qz + m[2, 3] * inverse_depth
    px, py, pz = _move_point(
        state.twists, observer, -float(rays[row, 2]), px, py, pz, inverse_depth
    )
    if row == host_row:  # the two motions cancel only to first order
        px, py, pz = host_x, host_y, 1.0
    inverse_z = 1 / max(pz, 1e-6)
    x, y, observed = px * inverse_z, py * inverse_z, inverse_depth * inverse_z
    dx, dy, dz = x - rays[row, 0], y - rays[row, 1], observed - measurements[row, 3]
    xx, yx, yy = measurements[row, 0], measurements[row, 1], measurements[row, 2]
    ray_gain = 1 + ((xx * dx) ** 2 + (yx * dx + yy * dy) ** 2) / _CAUCHY_SQUARED
    depth_gain = 1 + (measurements[row, 4] * dz) ** 2 / _CAUCHY_SQUARED
    is_in_front = pz > 1e-3
    ray_root = is_in_front / np.sqrt(ray_gain)
    depth_root = is_in_front * measurements[row, 4] / np.sqrt(depth_gain)
    whitening = (
        (xx * ray_root, 0.0, 0.0),
        (yx * ray_root, yy * ray_root, 0.0),
        (0.0, 0.0, depth_root),
    )
    for k in range(3):
        a, b, c = whitening[k]
        gx, gy, gz = a * inverse_z, b * inverse_z, -(a * x + b * y + c * observed) * inverse_z
        hx = gx * m[0, 0] + gy * m[1, 0] + gz * m[2, 0]
        hy = gx * m[0, 1] + gy * m[1, 1] + gz * m[2, 1]
        hz = gx * m[0, 2] + gy * m[1, 2] + gz * m[2, 2]
        by_observer = -gx, -gy, -gz, gy * pz - gz * py, gz * px - gx * pz, gx * py - gy * px
        by_host = hx, hy, hz, qy * hz - qz * hy, qz * hx - qx * hz, qx * hy - qy * hx
        by_inverse_depth = gx * m[0, 3] + gy * m[1, 3] + gz * m[2, 3] + c * inverse_z
        for side in range(2):
            by_pose, own_row = (by_observer, row) if side == 0 else (by_host, host_row)
            index, measured_y, by_readout = keyframe_indices[own_row], rays[own_row, 2], 0.0
            for j in range(3):
                jacobians[side, k, j] = by_pose[j] * inverse_depth
                jacobians[side, k, 3 + j] = by_pose[3 + j]
                jacobians[side, k, POSE_SIZE + j] = by_pose[3 + j] * measured_y
                by_readout += by_pose[j] * state.velocities[index, j]
                by_inverse_depth += by_pose[j] * state.twists[index, j] * measured_y
            jacobians[side, k, READOUT_COLUMN] = by_readout * inverse_depth * measured_y
        columns[0, k], columns[1, k] = by_inverse_depth, a * dx + b * dy + c * dz
    return _CAUCHY_SQUARED * np.log(ray_gain * depth_gain), observed
