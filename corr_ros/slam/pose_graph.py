"""The keyframe graph: similarity poses, relative-pose edges, and the drift along its paths."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from corr_ros.geometry.arrays import Array, Bools, Floats
from corr_ros.geometry.similarities import compute_scales, compute_tangents, remove_scales

# Map files store both dtypes.
NODE_DTYPE = np.dtype(
    [
        ("keyframe_id", "<i8"),
        ("stamp_ns", "<i8"),
        ("component_id", "<i8"),  # shared by connected nodes; the keyframe ID of one of them
        ("map_from_camera", "<f8", (4, 4)),  # a similarity, from the keyframe's own units
        ("scene_depth", "<f8"),  # in the keyframe's own units
        ("gravity_direction", "<f8", 3),  # in the camera frame; zero without an IMU
        ("is_metric", "?"),  # its scale is known, and so is not optimised
        ("is_fixed", "?"),  # part of the loaded map's reference component
        ("is_redundant", "?"),  # an older keyframe has the same view
    ]
)
EDGE_DTYPE = np.dtype(
    [
        ("keyframe_ids", "<i8", 2),  # a, b
        ("a_from_b", "<f8", (4, 4)),
        ("std_rad", "<f8"),  # of the rotation, and of the translation over b's scene depth
        ("is_link", "?"),  # measured by SLAM, and not by the odometry
        ("is_loop", "?"),  # a link between keyframes that the odometry had not related
    ]
)
SCALE_STD_FACTOR = 3.0  # an edge's standard deviation of the log scale, over its `std_rad`

_MAX_DEVIATIONS = 6.0
# Bounds on what calibration errors add: per unit of travel, and per radian of rotation.
_TRAVEL_DRIFT, _UNSCALED_TRAVEL_DRIFT, _ROTATION_DRIFT = 0.03, 0.1, 0.02
_MIN_TOLERANCE_RAD, _MIN_LOG_SCALE_TOLERANCE = 0.02, 0.1


@dataclass(frozen=True, slots=True)
class DriftBound:
    """The largest plausible error of the relative pose of two nodes."""

    translation: float  # in map units
    rotation_rad: float
    log_scale: float

    def contains(
        self, map_from_expected: Floats, map_from_measured: Floats, has_scale: bool
    ) -> bool:
        """Return whether the two similarities differ by no more than this bound."""
        error = compute_tangents(np.linalg.solve(map_from_expected, map_from_measured))
        return bool(
            np.linalg.norm(map_from_measured[:3, 3] - map_from_expected[:3, 3]) < self.translation
            and np.linalg.norm(error[3:6]) < self.rotation_rad
            and (abs(error[6]) < self.log_scale or not has_scale)
        )


UNBOUNDED_DRIFT = DriftBound(np.inf, np.inf, np.inf)


@dataclass(eq=False)
class PoseGraph:
    """Nodes in order of keyframe ID. An index is a row of `nodes`, and changes on a merge."""

    nodes: Array = field(default_factory=lambda: np.zeros(0, NODE_DTYPE))
    edges: Array = field(default_factory=lambda: np.zeros(0, EDGE_DTYPE))

    @property
    def poses(self) -> Floats:
        """(N, 4, 4) `map_from_camera`, as a writable view."""
        return np.asarray(self.nodes["map_from_camera"])

    @property
    def is_metric(self) -> bool:
        """Whether the map's unit is the metre."""
        is_original = self.nodes["is_fixed"] == self.nodes["is_fixed"].any()
        return bool(self.nodes["is_metric"][self.find_reference_nodes() & is_original].any())

    def find_reference_nodes(self) -> Bools:
        """Return the component that defines the map frame: the loaded one, or else the largest.

        The poses of the other components in that frame are unverified.
        """
        component_ids, is_fixed = self.nodes["component_id"], self.nodes["is_fixed"]
        ids, counts = np.unique(
            component_ids[is_fixed] if is_fixed.any() else component_ids, return_counts=True
        )
        return np.asarray(component_ids == (ids[counts.argmax()] if len(ids) else -1))

    def find_mapped_nodes(self) -> Bools:
        """Return the nodes of the reference component that have an image."""
        return np.asarray(self.find_reference_nodes() & ~self.nodes["is_redundant"])

    def copy(self) -> "PoseGraph":
        """Return an independent graph."""
        return PoseGraph(self.nodes.copy(), self.edges.copy())

    def find_indices(self, keyframe_ids: Array | int) -> Array:
        """Return the indices of the nodes with `keyframe_ids`, which must exist."""
        return np.asarray(np.searchsorted(self.nodes["keyframe_id"], keyframe_ids))

    def compute_scene_depths(self) -> Floats:
        """Return each node's scene depth in map units."""
        return np.asarray(self.nodes["scene_depth"] * compute_scales(self.poses))

    def add_edge(
        self,
        keyframe_ids: tuple[int, int],
        a_from_b: Floats,
        std_rad: float,
        is_link: bool = False,
        is_loop: bool = False,
    ) -> None:
        """Append an edge between the keyframes a and b."""
        edge = np.array([(keyframe_ids, a_from_b, std_rad, is_link, is_loop)], EDGE_DTYPE)
        self.edges = append_rows(self.edges, edge)

    def join_components(self, index_a: int, index_b: int, a_from_b: Floats) -> None:
        """Move one of the two nodes' components so that they have the pose `a_from_b`.

        It is the newer one, unless that has fixed nodes.
        """
        component_ids = self.nodes["component_id"]
        fixed_ids = component_ids[self.nodes["is_fixed"]]
        id_a, id_b = component_ids[[index_a, index_b]]
        if id_b in fixed_ids or (id_a > id_b and id_a not in fixed_ids):
            index_a, index_b, a_from_b = index_b, index_a, np.linalg.inv(a_from_b)
        is_moved = component_ids == component_ids[index_b]
        correction = self.poses[index_a] @ a_from_b @ np.linalg.inv(self.poses[index_b])
        self.poses[is_moved] = correction @ self.poses[is_moved]
        component_ids[is_moved] = component_ids[index_a]

    def scale_component(self, index: int, scale: float) -> None:
        """Scale the component of the node `index` about its first node, so that it has `scale`."""
        is_member = self.nodes["component_id"] == self.nodes["component_id"][index]
        factor, pivot = scale / compute_scales(self.poses[index]), self.poses[is_member][0, :3, 3]
        self.poses[is_member, :3] *= factor
        self.poses[is_member, :3, 3] += (1 - factor) * pivot

    def merge_nodes(self, target_ids: dict[int, int]) -> None:
        """Remove each key's node, and transfer its edges to the node of its value."""
        targets = np.arange(len(self.nodes))
        targets[self.find_indices(np.array([*target_ids]))] = self.find_indices(
            np.array([*target_ids.values()])
        )
        edges, indices = self.edges.copy(), self.find_indices(self.edges["keyframe_ids"])
        target_from_node = np.linalg.solve(self.poses[targets], self.poses)
        node_from_target = np.linalg.inv(target_from_node)
        edges["a_from_b"] = (
            target_from_node[indices[:, 0]] @ edges["a_from_b"] @ node_from_target[indices[:, 1]]
        )
        edges["keyframe_ids"] = self.nodes["keyframe_id"][targets[indices]]
        pairs = np.sort(targets[indices], axis=1)
        first_rows = np.unique(pairs, axis=0, return_index=True)[1]
        self.edges = edges[np.sort(first_rows[pairs[first_rows, 0] != pairs[first_rows, 1]])]
        self.nodes = self.nodes[targets == np.arange(len(targets))]

    def create_adjacency(self) -> sparse.csr_array:
        """Return the (N, N) matrix with the rotation variance of each edge from a to b."""
        indices = self.find_indices(self.edges["keyframe_ids"]).astype(np.int32)
        shape = len(self.nodes), len(self.nodes)
        return sparse.csr_array((self.edges["std_rad"] ** 2, tuple(indices.T)), shape)


class ShortestPaths:
    """The paths of least variance from the node `source_index` to all others."""

    def __init__(self, graph: PoseGraph, source_index: int) -> None:
        self._graph, self._source_index = graph, source_index
        self.variances, self._predecessors = dijkstra(
            graph.create_adjacency(), False, source_index, return_predecessors=True
        )

    def compute_drift_bound(self, index: int) -> DriftBound:
        """Return the bound on the source's pose relative to the node `index`."""
        if np.isinf(self.variances[index]):
            return UNBOUNDED_DRIFT
        return DriftBound(*self._bounds[index].tolist())

    @cached_property
    def _bounds(self) -> Floats:
        """(N, 3) fields of each node's `DriftBound`. Every term is a sum along the node's path."""
        nodes, poses, depths = (
            self._graph.nodes,
            self._graph.poses,
            self._graph.compute_scene_depths(),
        )
        parents = np.where(self._predecessors < 0, np.arange(len(nodes)), self._predecessors)
        path_variances = np.nan_to_num(self.variances, posinf=0.0)
        variances, is_unscaled = path_variances - path_variances[parents], ~nodes["is_metric"]
        scale_variances = variances * SCALE_STD_FACTOR**2 * is_unscaled
        positions, rotations = poses[:, :3, 3], remove_scales(poses)[:, :3, :3]
        squared_lever_arms = np.square(positions - positions[self._source_index]).sum(axis=1)
        lengths = np.linalg.norm(positions - positions[parents], axis=1)
        cosines = (np.einsum("nij,nij->n", rotations, rotations[parents]) - 1) / 2
        drifts = np.where(is_unscaled, _UNSCALED_TRAVEL_DRIFT, _TRAVEL_DRIFT)
        sums = np.array(
            [
                variances * depths**2 + (variances + scale_variances) * squared_lever_arms,
                scale_variances,
                drifts * lengths,
                np.arccos(cosines.clip(-1, 1)),
                drifts**2 * lengths / depths,
            ]
        )
        while (parents != (grandparents := parents[parents])).any():  # pointer jumping
            sums, parents = sums + sums.take(parents, axis=1), grandparents
        translation_variance, scale_variance, travel_drift, angle_rad, squared_scale_drift = sums
        min_translation = _MIN_TOLERANCE_RAD * depths[self._source_index]
        return np.column_stack(
            [
                _MAX_DEVIATIONS * np.sqrt(translation_variance) + travel_drift + min_translation,
                _MAX_DEVIATIONS * np.sqrt(path_variances)
                + _ROTATION_DRIFT * angle_rad
                + _MIN_TOLERANCE_RAD,
                _MAX_DEVIATIONS * np.sqrt(scale_variance)
                + np.sqrt(squared_scale_drift)
                + _MIN_LOG_SCALE_TOLERANCE,
            ]
        )


def append_rows(array: Array, rows: Array) -> Array:
    """Return the concatenation of two structured arrays; as bytes, it is ten times faster."""
    return np.concatenate([array.view(np.uint8), rows.view(np.uint8)]).view(array.dtype)
