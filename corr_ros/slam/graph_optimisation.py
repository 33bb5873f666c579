"""Gauss-Newton optimisation of the pose graph, with SciPy's sparse solver.

Each node has seven unknowns, a tangent vector applied on the right. The scale of a metric node is
constant, which gives SE(3). Measured gravity directions constrain roll and pitch, which leaves
four degrees of freedom.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from corr_ros.geometry.arrays import Array, Bools, Floats
from corr_ros.geometry.similarities import (
    compute_adjoints,
    compute_cross_matrices,
    compute_tangents,
    create_similarities,
    remove_scales,
)
from corr_ros.slam.pose_graph import SCALE_STD_FACTOR, PoseGraph

NODE_SIZE = 7

_MAX_ITERATIONS = 10
_CONVERGED_RAD = 2e-4
_CAUCHY_SQUARED = 100.0  # squared deviations at which a link has half its weight
_GRAVITY_STD_RAD = 0.005


class NormalEquations(NamedTuple):
    """The Hessian as (K, S, S) blocks at (K, 2) node indices, and the (N, S) gradient.

    Blocks at the same indices are summed. A block off the diagonal also stands for its transpose.
    """

    block_indices: Array
    blocks: Floats
    gradient: Floats
    cost: float

    def add(self, other: "NormalEquations") -> "NormalEquations":
        """Return the equations of the sum of both costs."""
        return NormalEquations(
            np.concatenate([self.block_indices, other.block_indices]),
            np.concatenate([self.blocks, other.blocks]),
            self.gradient + other.gradient,
            self.cost + other.cost,
        )

    def solve(self, unknown_indices: Array) -> Floats:
        """Return the (N, S) Gauss-Newton step.

        `unknown_indices` (N, S) is -1 for a constant. Entries with one index are one unknown.
        """
        offsets, is_unknown = unknown_indices, unknown_indices >= 0
        unknown_count = int(offsets.max()) + 1
        index_a, index_b = self.block_indices.T
        rows, columns = np.broadcast_arrays(offsets[index_a, :, None], offsets[index_b, None, :])
        is_used = (rows >= 0) & (columns >= 0)
        values = self.blocks * np.where(index_a == index_b, 0.5, 1.0)[:, None, None]
        half = sparse.csc_array(
            (values[is_used], (rows[is_used], columns[is_used])), (unknown_count, unknown_count)
        )
        hessian = (half + half.T).tocsc()
        hessian.setdiag(hessian.diagonal() * (1 + 1e-12) + 1e-9)
        factors = splu(hessian, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        gradient = np.bincount(offsets[is_unknown], self.gradient[is_unknown])
        return np.asarray(factors.solve(-gradient)[offsets] * is_unknown)


def index_unknowns(is_unknown: Bools) -> Array:
    """Return consecutive indices where `is_unknown`, and -1 elsewhere."""
    indices = np.cumsum(is_unknown, dtype=np.int32).reshape(is_unknown.shape) - 1
    return np.where(is_unknown, indices, -1)


class GraphFactors:
    """The edges and gravity measurements of `graph` that involve the nodes `is_free`.

    `is_free` loses one node of each component that has no constant node, to fix the gauge.
    """

    def __init__(self, graph: PoseGraph, is_free: Bools) -> None:
        nodes = graph.nodes
        self.is_free = is_free = is_free & ~nodes["is_fixed"]
        component_ids, first_indices = np.unique(nodes["component_id"], return_index=True)
        is_floating = ~np.isin(component_ids, nodes["component_id"][~is_free])
        is_free[first_indices[is_floating]] = False
        indices = graph.find_indices(graph.edges["keyframe_ids"])
        self.edge_rows = np.flatnonzero(is_free[indices].any(axis=1))
        self.edge_indices, edges = indices[self.edge_rows], graph.edges[self.edge_rows]
        self.is_robust = edges["is_link"].copy()
        self._b_from_a = np.linalg.inv(edges["a_from_b"])
        self._weights = np.ones((len(edges), NODE_SIZE)) / edges["std_rad"][:, None]
        self._weights[:, :3] /= nodes["scene_depth"][self.edge_indices[:, 1], None]
        self._weights[:, 6] /= SCALE_STD_FACTOR
        self._gravity = nodes["gravity_direction"]
        self._component_indices = np.searchsorted(component_ids, nodes["component_id"])

    def scale_edge_stds(self, factor: float, is_selected: Bools) -> None:
        """Multiply the standard deviations of the selected `edge_rows` by `factor`."""
        self._weights[is_selected] /= factor

    def linearise(self, poses: Floats) -> NormalEquations:
        """Return the normal equations at the (N, 4, 4) `poses`."""
        index_a, index_b = self.edge_indices.T
        a_from_b = np.linalg.solve(poses[index_a], poses[index_b])
        errors = self._b_from_a @ a_from_b
        residuals = compute_tangents(errors) * self._weights
        squares = np.square(residuals).sum(axis=1)
        relative_squares = self.is_robust * squares / _CAUCHY_SQUARED
        robust_roots = (1 + relative_squares[:, None]) ** -0.5
        jacobian_b = np.tile(np.eye(NODE_SIZE), (len(errors), 1, 1))
        jacobian_b[:, :3, :3] = errors[:, :3, :3]
        jacobian_b *= (self._weights * robust_roots)[:, :, None]
        jacobian_a = -jacobian_b @ compute_adjoints(np.linalg.inv(a_from_b))
        gradient = np.zeros((len(poses), NODE_SIZE))
        for indices, jacobian in ((index_a, jacobian_a), (index_b, jacobian_b)):
            np.add.at(
                gradient, indices, np.einsum("nij,ni->nj", jacobian, residuals * robust_roots)
            )
        pairs = (jacobian_a, jacobian_a), (jacobian_a, jacobian_b), (jacobian_b, jacobian_b)
        equations = NormalEquations(
            np.concatenate([self.edge_indices[:, pair] for pair in ([0, 0], [0, 1], [1, 1])]),
            np.concatenate([left.swapaxes(1, 2) @ right for left, right in pairs]),
            gradient,
            squares[~self.is_robust].sum() + _CAUCHY_SQUARED * np.log1p(relative_squares).sum(),
        )
        return equations.add(self._linearise_gravity(poses)) if self._gravity.any() else equations

    def _linearise_gravity(self, poses: Floats) -> NormalEquations:
        """Return the factors that align each measured gravity with its component's mean."""
        indices = np.flatnonzero(self._gravity.any(axis=1))
        rotations, measured = remove_scales(poses[indices])[:, :3, :3], self._gravity[indices]
        in_map = np.einsum("nij,nj->ni", rotations, measured)
        sums = np.zeros((len(poses), 3))
        np.add.at(sums, self._component_indices[indices], in_map)
        means = sums[self._component_indices[indices]]
        residuals = in_map - means / np.linalg.norm(means, axis=1, keepdims=True)
        jacobians = np.zeros((len(indices), 3, NODE_SIZE))
        jacobians[:, :, 3:6] = -rotations @ compute_cross_matrices(measured) / _GRAVITY_STD_RAD
        gradient = np.zeros((len(poses), NODE_SIZE))
        gradient[indices] = np.einsum("nij,ni->nj", jacobians, residuals / _GRAVITY_STD_RAD)
        return NormalEquations(
            np.column_stack([indices, indices]),
            jacobians.swapaxes(1, 2) @ jacobians,
            gradient,
            float(np.square(residuals / _GRAVITY_STD_RAD).sum()),
        )


def optimise_graph(graph: PoseGraph, is_free: Bools, trusted_row: int | None = None) -> None:
    """Move the nodes `is_free` in place.

    Links have a Cauchy loss, so one that contradicts the rest has no effect. The exception is the
    edge `trusted_row`: a new loop, whose residual is the drift that it must remove.
    """
    factors = GraphFactors(graph, is_free)
    factors.is_robust &= factors.edge_rows != trusted_row
    is_unknown = np.repeat(factors.is_free[:, None], NODE_SIZE, axis=1)
    is_unknown[:, 6] &= ~graph.nodes["is_metric"]
    for _ in range(_MAX_ITERATIONS if is_unknown.any() else 0):
        step = factors.linearise(graph.poses).solve(index_unknowns(is_unknown))
        if apply_step(graph, step) < _CONVERGED_RAD:
            break


def apply_step(graph: PoseGraph, step: Floats) -> float:
    """Apply the (N, 7) `step` to the poses. Return the largest change of a view, in radians."""
    indices = np.flatnonzero(step.any(axis=1))
    graph.poses[indices] = graph.poses[indices] @ create_similarities(step[indices])
    parallax = np.abs(step[:, :3]).max(axis=1) / graph.nodes["scene_depth"]
    return float(max(parallax.max(), np.abs(step[:, 3:]).max()))
