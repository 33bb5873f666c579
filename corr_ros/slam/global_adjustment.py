"""Bundle adjustment of the keyframe poses and all their landmarks, across loops.

A landmark is an inverse depth along the ray of its first observation, which is its host's if that
keyframe is in the map. The graph's edges summarise the same observations, so they get a low
weight: they only constrain keyframes that share few landmarks, and a monocular map's scale.

The odometry models only the rotation during a rolling shutter's readout. Here that rotation is
estimated again, with the translation. The readout time of the translation is one more unknown,
so the images decide whether it applies.
"""

import numpy as np
from scipy import sparse

from corr_ros.core.keyframes import LANDMARK_INDEX_BITS
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.slam.calibration_history import CalibrationHistory
from corr_ros.slam.graph_optimisation import (
    NODE_SIZE,
    GraphFactors,
    NormalEquations,
    apply_step,
    index_unknowns,
)
from corr_ros.slam.keyframe_store import KeyframeStore
from corr_ros.slam.pose_graph import PoseGraph
from corr_ros.slam.reprojection import (
    POSE_SIZE,
    READOUT_COLUMN,
    ROLLING_SHUTTER_STATE_SIZE,
    BundleState,
    Observations,
    ReducedSystem,
    linearise_observations,
)

_MAX_FREE_KEYFRAME_COUNT = 1500  # the newest ones; this bounds the time and the memory
_MAX_ITERATIONS = 6
_CONVERGED_RAD = 3e-4
_MAX_TRACK_LENGTH = 40  # observations of a landmark; its cost grows with their square
# Priors per unit of ray y: on the change of a keyframe's rotation, and of the readout time.
_ROTATION_STD_RAD, _READOUT_STD_S = 1e-3, 0.02
_EDGE_STD_FACTOR = 100.0


def run_global_adjustment(
    graph: PoseGraph, store: KeyframeStore, calibrations: CalibrationHistory
) -> None:
    """Refine the poses in `graph` and the points in `store`, and reset the edges to the result."""
    is_newest = np.arange(len(graph.nodes)) >= len(graph.nodes) - _MAX_FREE_KEYFRAME_COUNT
    adjustment_graph = graph.copy()
    factors = GraphFactors(adjustment_graph, is_newest)
    if not factors.is_free.any():
        return
    calibrations.update_rays(store)
    node_indices = np.unique(factors.edge_indices)
    nodes = graph.nodes[node_indices]
    points = [store.read_points(keyframe_id) for keyframe_id in nodes["keyframe_id"]]
    # The edges of a metric keyframe without measured depths hold the scale of the IMU or wheels.
    has_external_scale = nodes["is_metric"] & [not each["depth_weight"].any() for each in points]
    factors.scale_edge_stds(
        _EDGE_STD_FACTOR, ~np.isin(factors.edge_indices[:, 1], node_indices[has_external_scale])
    )
    observations, point_rows = _collect_observations(nodes, points)
    solver = _BundleSolver(adjustment_graph, factors, node_indices, observations, calibrations)
    if (observed_inverse_depths := solver.minimise_cost()) is None:
        return
    graph.poses[:] = adjustment_graph.poses
    poses_a, poses_b = graph.poses[factors.edge_indices.T]
    graph.edges["a_from_b"][factors.edge_rows] = np.linalg.solve(poses_a, poses_b)
    all_inverse_depths = np.concatenate([each["inverse_depth"] for each in points])
    all_inverse_depths[point_rows] = observed_inverse_depths
    parts = np.split(all_inverse_depths, np.cumsum([len(each) for each in points])[:-1])
    for node, own_points, part, twist in zip(nodes, points, parts, solver.twists, strict=True):
        if not node["is_fixed"]:
            own_points["inverse_depth"] = part
            _remove_shutter_motion(own_points, twist)
            store.write_points(node["keyframe_id"], own_points)
    calibrations.set_readout(nodes["keyframe_id"], solver.readout_change_s)


class _BundleSolver:
    """Gauss-Newton iterations that move the poses of `graph` in place."""

    def __init__(
        self,
        graph: PoseGraph,
        factors: GraphFactors,
        node_indices: Array,
        observations: Observations,
        calibrations: CalibrationHistory,
    ) -> None:
        self._graph, self._factors, self._node_indices = graph, factors, node_indices
        self._observations, self._inverse_depths = observations, observations.priors[:, 0].copy()
        self._block_indices = node_indices[np.argwhere(observations.block_table >= 0)]
        self._velocities, self.twists, has_rolling_shutter = calibrations.get_shutter_motions(
            graph.nodes["keyframe_id"][node_indices]
        )
        self.readout_change_s = 0.0
        self._size = ROLLING_SHUTTER_STATE_SIZE if has_rolling_shutter.any() else POSE_SIZE
        is_unknown = np.zeros((len(graph.nodes), self._size), np.bool_)
        is_unknown[:, :POSE_SIZE] = factors.is_free[:, None]
        is_unknown[node_indices, POSE_SIZE:READOUT_COLUMN] = has_rolling_shutter[:, None]
        self._unknown_indices = index_unknowns(is_unknown)
        self._unknown_indices[:, READOUT_COLUMN:] = np.count_nonzero(is_unknown)  # shared by all

    def minimise_cost(self) -> Floats | None:
        """Return each observation's inverse depth at the minimum; None if the cost did not fall."""
        costs, change_rad = [], np.inf
        while True:
            equations, system = self._linearise()
            costs.append(equations.cost)
            if change_rad < _CONVERGED_RAD or len(costs) > _MAX_ITERATIONS:
                return system.observed_inverse_depths if costs[-1] < costs[0] else None
            change_rad = self._apply_step(equations.solve(self._unknown_indices), system)

    def _linearise(self) -> tuple[NormalEquations, ReducedSystem]:
        poses, size = self._graph.poses[self._node_indices], self._size
        state = BundleState(
            poses, np.linalg.inv(poses), self._velocities, self.twists, self._inverse_depths
        )
        observation_count = len(self._observations.rays)
        system = ReducedSystem(
            np.zeros((len(self._block_indices), size, size)),
            np.zeros((len(poses), size)),
            np.zeros((observation_count, size)),
            np.zeros((len(self._inverse_depths), 2)),
            np.zeros(observation_count),
        )
        cost = linearise_observations(self._observations, state, system)
        gradient = np.zeros(self._unknown_indices.shape)
        gradient[self._node_indices] = system.gradient
        equations = NormalEquations(self._block_indices, system.blocks, gradient, cost)
        return equations.add(self._linearise_edges()).add(self._linearise_shutter_priors()), system

    def _linearise_edges(self) -> NormalEquations:
        """Return the graph's factors without the scale, padded to the size of a state."""
        block_indices, blocks, gradient, cost = self._factors.linearise(self._graph.poses)
        unpadded, padded = (0, 0), (0, self._size - POSE_SIZE)
        blocks = np.pad(blocks[:, :POSE_SIZE, :POSE_SIZE], (unpadded, padded, padded))
        gradient = np.pad(gradient[:, :POSE_SIZE], (unpadded, padded))
        return NormalEquations(block_indices, blocks, gradient, cost)

    def _linearise_shutter_priors(self) -> NormalEquations:
        indices = self._node_indices
        information = np.zeros(ROLLING_SHUTTER_STATE_SIZE)
        information[POSE_SIZE:] = _ROTATION_STD_RAD**-2
        information[READOUT_COLUMN] = _READOUT_STD_S**-2 / len(indices)
        changes = np.zeros((len(self._unknown_indices), ROLLING_SHUTTER_STATE_SIZE))
        changes[indices, POSE_SIZE:READOUT_COLUMN] = self.twists[:, 3:]
        changes[indices, READOUT_COLUMN] = self.readout_change_s
        return NormalEquations(
            np.column_stack([indices, indices]),
            np.tile(np.diag(information[: self._size]), (len(indices), 1, 1)),
            (information * changes)[:, : self._size],
            float((information * changes**2).sum()),
        )

    def _apply_step(self, step: Floats, system: ReducedSystem) -> float:
        """Apply the (N, S) `step`. Return the largest change of a view, in radians."""
        own_step = step[self._node_indices]
        observer_steps = own_step[self._observations.keyframe_indices]
        products = np.einsum("ij,ij->i", system.couplings, observer_steps)
        curvatures, slopes = system.depth_terms.T
        slopes = slopes + np.add.reduceat(products, self._observations.starts[:-1])
        self._inverse_depths -= slopes / curvatures
        if self._size > POSE_SIZE:
            self.readout_change_s += float(own_step[0, READOUT_COLUMN])
            self.twists[:, :3] += own_step[0, READOUT_COLUMN] * self._velocities
            self.twists[:, 3:] += own_step[:, POSE_SIZE:READOUT_COLUMN]
        pose_step = np.pad(step[:, :POSE_SIZE], ((0, 0), (0, NODE_SIZE - POSE_SIZE)))
        return apply_step(self._graph, pose_step)


def _remove_shutter_motion(points: Array, twist: Floats) -> None:
    """Correct `points` in place for the camera's motion `twist` (6,) per unit of ray y."""
    rays = np.column_stack([points["ray"], np.ones(len(points))])
    motions = np.outer(points["inverse_depth"], twist[:3]) + np.cross(twist[3:], rays)
    rays += points["measured_ray"][:, 1:] * motions
    points["ray"] = rays[:, :2] / rays[:, 2:]
    for name in ("inverse_depth", "measured_inverse_depth"):
        points[name] /= rays[:, 2]


def _collect_observations(nodes: Array, points: list[Array]) -> tuple[Observations, Array]:
    """Return the observations of shared landmarks, and their rows in the concatenated `points`."""

    def gather_field(name: str) -> Array:
        return np.concatenate([each[name] for each in points])

    landmark_ids = gather_field("landmark_id")
    keyframe_indices = np.repeat(np.arange(len(nodes)), [len(each) for each in points])
    is_observer = landmark_ids >> LANDMARK_INDEX_BITS != nodes["keyframe_id"][keyframe_indices]
    rows = np.argsort(2 * landmark_ids + is_observer, kind="stable")
    _, starts, counts = np.unique(landmark_ids[rows], return_index=True, return_counts=True)
    ranks = np.arange(len(rows)) - np.repeat(starts, counts)
    strides = np.repeat(-(-counts // _MAX_TRACK_LENGTH), counts)
    is_used = (ranks % strides == 0) & np.repeat(counts > 1, counts)
    rows, starts = rows[is_used], np.flatnonzero(ranks[is_used] == 0)
    keyframe_indices, boundaries = keyframe_indices[rows], np.append(starts, len(rows))
    incidence = sparse.csr_array(
        (np.ones(len(rows), np.float32), keyframe_indices, boundaries), (len(starts), len(nodes))
    )
    is_block = np.triu((incidence.T @ incidence).toarray() > 0)
    block_table = np.full(is_block.shape, -1, np.int32)
    block_table[is_block] = np.arange(np.count_nonzero(is_block))
    inverse_depths = gather_field("inverse_depth")[rows[starts]].astype(np.float64)
    names = "whitening", "measured_inverse_depth", "depth_weight"
    observations = Observations(
        np.column_stack([gather_field("ray")[rows], gather_field("measured_ray")[rows, 1]]),
        np.column_stack([gather_field(name)[rows] for name in names]),
        keyframe_indices,
        boundaries,
        np.column_stack([inverse_depths, nodes["scene_depth"][keyframe_indices[starts]] ** 2]),
        block_table,
    )
    return observations, rows
