"""Inserts keyframe records into the map: links them to older keyframes, and closes loops."""

from collections.abc import Callable

import numpy as np

from corr_ros.core.keyframes import (
    LANDMARK_INDEX_BITS,
    KeyframeRecord,
    SegmentState,
    compute_positions,
    has_known_depth,
)
from corr_ros.core.types import Frame
from corr_ros.geometry.arrays import Bools, Floats
from corr_ros.geometry.similarities import apply_scales, compute_scales, compute_tangents
from corr_ros.slam.calibration_history import CalibrationHistory
from corr_ros.slam.global_adjustment import run_global_adjustment
from corr_ros.slam.graph_optimisation import optimise_graph
from corr_ros.slam.keyframe_map import KeyframeMap, MapAlignment
from corr_ros.slam.keyframe_store import KeyframeData, encode_image
from corr_ros.slam.pose_graph import NODE_DTYPE, PoseGraph, ShortestPaths, append_rows
from corr_ros.slam.relocaliser import DriftGate, Relocaliser
from corr_ros.slam.scale_history import ScaleHistory
from corr_ros.slam.verification import LoopConstraint, LoopVerifier, PlaceQuery

_RECENT_KEYFRAME_COUNT = 8  # of the same segment, which the odometry has already related
_ATTEMPT_COUNT = 2  # per keyframe: from its predicted pose, and again from place recognition
_MIN_COVISIBLE_COUNT = 20  # landmarks
_MIN_NOISE_PX = 0.15  # the floor of an edge's standard deviation
# Nodes within this many edges need no place recognition, and links to them close no real loop.
_NEAR_EDGE_COUNT = 20
# A link that moves its keyframe by less than either of these waits for bundle adjustment.
_MIN_CORRECTION_PX, _MIN_CORRECTION_DEVIATIONS = 3.0, 10.0
_BRIDGE_STD_RAD = 0.03  # of the edge across a gap that the IMU or the wheels have bridged
_REDUNDANT_VIEW_DISTANCE = 0.2
_MAX_REDUNDANT_COUNT = 300  # redundant keyframes that wait for a bundle adjustment
_MIN_ADJUSTMENT_INTERVAL = 100  # keyframes


class LoopCloser:
    """Extends `keyframe_map`. It never writes to the odometry's local map.

    `on_merge` receives the ID of each removed keyframe, that of the keyframe which replaces it,
    and `target_from_removed`.
    """

    def __init__(
        self,
        keyframe_map: KeyframeMap,
        verifier: LoopVerifier,
        on_merge: Callable[[int, int, Floats], None] | None = None,
    ) -> None:
        self._map, self._verifier, self._on_merge = keyframe_map, verifier, on_merge
        self._relocaliser = Relocaliser(keyframe_map, verifier)
        self._calibrations, self._scales = CalibrationHistory(), ScaleHistory()
        self._recent_ids: list[int] = []
        self._target_ids: dict[int, int] = {}  # by redundant keyframe, oldest first
        self._unadjusted_count = 0
        self._has_unadjusted_link = False
        self._world_from_camera = np.eye(4)  # the odometry's similarity of the newest node
        self.has_corrections = False  # from links or from bundle adjustment
        self.revision = 0  # counts the changes of existing poses

    def add_keyframe(
        self, record: KeyframeRecord, alignment: MapAlignment, should_link: bool
    ) -> None:
        """Insert `record`, whose segment has the pose `alignment`; link it if `should_link`."""
        graph, segment = self._map.graph, alignment.segment
        self._add_node(record, segment, alignment.map_from_segment)
        working_camera = self._verifier.get_working_camera(Frame(record.image, record.view))
        positions = compute_positions(record.points[has_known_depth(record.points)])
        query = PlaceQuery(
            working_camera, record.image, positions, segment.has_depth_sensor, record.ray_correction
        )
        is_candidate = ~graph.nodes["is_redundant"]
        is_candidate &= ~np.isin(graph.nodes["keyframe_id"], self._recent_ids)
        revision = self.revision
        constraints = []
        if should_link and alignment.is_localised and not graph.find_reference_nodes()[-1]:
            constraints = self._join_at_alignment(record, query, is_candidate, alignment)
        if should_link and not constraints:
            constraints = self._link_keyframe(record, query, is_candidate)
        self._store_keyframe(record, query, constraints, is_candidate)
        self._calibrations.add_keyframe(record)
        self._unadjusted_count += 1
        interval = max(_MIN_ADJUSTMENT_INTERVAL, len(graph.nodes) // 2)
        if len(self._target_ids) >= _MAX_REDUNDANT_COUNT:
            self.adjust_map()
            self._merge_oldest_redundant()
        elif self.revision != revision and self._unadjusted_count >= interval:
            self.adjust_map()

    def adjust_map(self) -> None:
        """Run a global bundle adjustment, if it has information that the odometry lacked."""
        graph = self._map.graph
        if self._scales.update_scales(graph):
            optimise_graph(graph, np.ones(len(graph.nodes), np.bool_))
            self.revision += 1
        has_unadjusted_shutter = self._unadjusted_count and self._calibrations.has_rolling_shutter
        if self._has_unadjusted_link or has_unadjusted_shutter:
            run_global_adjustment(graph, self._map.store, self._calibrations)
            self.has_corrections = True
            self._has_unadjusted_link, self._unadjusted_count = False, 0
            self.revision += 1

    def create_reduced_graph(self) -> PoseGraph:
        """Return a copy of the graph without its redundant keyframes."""
        graph = self._map.graph.copy()
        graph.merge_nodes(self._target_ids)
        return graph

    def _add_node(
        self, record: KeyframeRecord, segment: SegmentState, map_from_segment: Floats
    ) -> None:
        """Append the node of `record`, and its odometry edge.

        With an IMU or wheels, a monocular node's scale follows the odometry's metric estimate.
        """
        graph, node = self._map.graph, np.zeros(1, NODE_DTYPE)
        node["keyframe_id"], node["stamp_ns"] = record.keyframe_id, record.view.stamp_ns
        node["scene_depth"], node["is_metric"] = record.scene_depth, segment.is_metric
        world_from_camera = segment.world_from_segment @ record.segment_from_camera
        scale = float(compute_scales(world_from_camera))
        if segment.gravity is not None:
            node["gravity_direction"] = segment.gravity @ world_from_camera[:3, :3] / scale
        previous_from_camera = record.previous_from_camera
        std_rad = _compute_std_rad(record, record.noise_px)
        if previous_from_camera is None and segment.is_continuous and self._recent_ids:
            previous_from_camera = np.linalg.solve(self._world_from_camera, world_from_camera)
            std_rad = _BRIDGE_STD_RAD
        elif previous_from_camera is not None and graph.nodes["is_metric"][-1]:
            scale_change = scale / compute_scales(self._world_from_camera)
            previous_from_camera = apply_scales(previous_from_camera, scale_change)
        if previous_from_camera is None:
            node["component_id"] = record.keyframe_id
            node["map_from_camera"] = map_from_segment @ record.segment_from_camera
        else:
            previous = graph.nodes[-1]
            node["component_id"] = previous["component_id"]
            node["map_from_camera"] = previous["map_from_camera"] @ previous_from_camera
            keyframe_ids = previous["keyframe_id"], record.keyframe_id
            graph.add_edge(keyframe_ids, previous_from_camera, std_rad)
        if record.previous_from_camera is None:
            self._recent_ids = []
        graph.nodes, self._world_from_camera = append_rows(graph.nodes, node), world_from_camera
        if segment.is_metric and not segment.has_depth_sensor:
            self._scales.add_keyframe(record, scale)
        members = graph.nodes[graph.nodes["component_id"] == node["component_id"]]
        if segment.is_metric and not (members["is_metric"][:-1] | members["is_fixed"][:-1]).any():
            graph.scale_component(len(graph.nodes) - 1, scale)
        self._recent_ids = [*self._recent_ids[-_RECENT_KEYFRAME_COUNT:], record.keyframe_id]
        self._map.next_keyframe_id = record.keyframe_id + 1

    def _join_at_alignment(
        self,
        record: KeyframeRecord,
        query: PlaceQuery,
        is_candidate: Bools,
        alignment: MapAlignment,
    ) -> list[LoopConstraint]:
        """Link the newest node to the map in which a frame of its segment has been localised."""
        graph = self._map.graph
        gate = self._relocaliser.create_gate(
            alignment.map_from_segment @ record.segment_from_camera, 0.0
        )
        is_allowed = is_candidate & graph.find_reference_nodes()
        for link in self._relocaliser.verify_neighbours(query, is_allowed, gate, _ATTEMPT_COUNT):
            if link.has_scale:
                self._add_link(record, link, ShortestPaths(graph, len(graph.nodes) - 1))
                return [link]
        return []

    def _link_keyframe(
        self, record: KeyframeRecord, query: PlaceQuery, is_candidate: Bools
    ) -> list[LoopConstraint]:
        """Add edges from older keyframes to the newest node, and return their constraints."""
        graph, constraints = self._map.graph, []
        paths = ShortestPaths(graph, len(graph.nodes) - 1)
        gate = DriftGate(graph.poses[-1].copy(), paths.compute_drift_bound)
        is_covisible = self._find_covisible_nodes(record)  # the odometry has related these
        for link in self._relocaliser.verify_neighbours(
            query, is_candidate & ~is_covisible, gate, _ATTEMPT_COUNT
        ):
            if link.has_scale:
                self._add_link(record, link, paths)
                constraints.append(link)
                paths = ShortestPaths(graph, len(graph.nodes) - 1)
                break
        near_variance = _NEAR_EDGE_COUNT * _compute_std_rad(record, record.noise_px) ** 2
        is_distant = is_candidate & ~is_covisible & (paths.variances > near_variance)
        is_distant[graph.find_indices(np.array([each.keyframe_id for each in constraints]))] = False
        gate = DriftGate(graph.poses[-1].copy(), paths.compute_drift_bound)
        loop = self._relocaliser.recognise_place(query, is_distant, gate, _ATTEMPT_COUNT)
        if loop is not None and loop.has_scale:
            self._add_link(record, loop, paths)
            constraints.append(loop)
        return constraints

    def _find_covisible_nodes(self, record: KeyframeRecord) -> Bools:
        """Return which nodes host many of the landmarks that the odometry observed in `record`."""
        host_ids, counts = np.unique(
            record.points["landmark_id"] >> LANDMARK_INDEX_BITS, return_counts=True
        )
        return np.isin(
            self._map.graph.nodes["keyframe_id"], host_ids[counts >= _MIN_COVISIBLE_COUNT]
        )

    def _add_link(self, record: KeyframeRecord, link: LoopConstraint, paths: ShortestPaths) -> None:
        """Add the edge of `link`, and correct the nodes whose drift it reveals."""
        graph = self._map.graph
        index, map_from_query = self._relocaliser.compute_pose(link)
        is_loop = not self._find_covisible_nodes(record)[index]
        keyframe_ids = link.keyframe_id, record.keyframe_id
        std_rad = _compute_std_rad(record, link.noise_px)
        graph.add_edge(keyframe_ids, link.keyframe_from_query, std_rad, True, is_loop)
        is_other_segment = link.keyframe_id < record.segment_id
        self._has_unadjusted_link |= (
            is_other_segment or record.keyframe_id - link.keyframe_id > _NEAR_EDGE_COUNT
        )
        if graph.nodes["component_id"][index] != graph.nodes["component_id"][-1]:
            graph.join_components(index, len(graph.nodes) - 1, link.keyframe_from_query)
            self.revision += 1
            return
        error = compute_tangents(np.linalg.solve(graph.poses[-1], map_from_query))
        x, y, z = error[:3] / record.scene_depth
        error_rad = np.linalg.norm([x + error[4], y - error[3], z, error[5]])  # the image's motion
        min_error_px = max(_MIN_CORRECTION_PX, _MIN_CORRECTION_DEVIATIONS * link.noise_px)
        if error_rad * record.focal_px > min_error_px:
            is_free = np.isfinite(paths.variances) & (paths.variances <= 3 * paths.variances[index])
            optimise_graph(graph, is_free, trusted_row=len(graph.edges) - 1)
            self._has_unadjusted_link = True
            self.revision += 1

    def _store_keyframe(
        self,
        record: KeyframeRecord,
        query: PlaceQuery,
        constraints: list[LoopConstraint],
        is_candidate: Bools,
    ) -> None:
        """Store the newest keyframe; only its points if a related candidate has the same view."""
        graph = self._map.graph
        points = np.concatenate([record.points, *(each.points for each in constraints)])
        points = points[np.unique(points["landmark_id"], return_index=True)[1]]
        data = KeyframeData(points.tobytes())
        is_related = is_candidate & self._find_covisible_nodes(record)
        is_related[graph.find_indices(np.array([each.keyframe_id for each in constraints]))] = True
        distances = self._relocaliser.compute_view_distances(graph.poses[-1])
        distances[~is_related] = np.inf
        if distances.min() < _REDUNDANT_VIEW_DISTANCE:
            self._target_ids[record.keyframe_id] = int(
                graph.nodes["keyframe_id"][distances.argmin()]
            )
            graph.nodes["is_redundant"][-1] = True
        else:
            image, range_points = encode_image(record.image), record.range_points.astype("<f2")
            descriptors = query.descriptors.tobytes()
            data = KeyframeData(data.points, image, descriptors, range_points.tobytes())
        self._map.add_keyframe_data(record.keyframe_id, record.view, data)

    def _merge_oldest_redundant(self) -> None:
        graph = self._map.graph
        removed_ids = [*self._target_ids][: _MAX_REDUNDANT_COUNT // 2]
        target_ids = {removed_id: self._target_ids.pop(removed_id) for removed_id in removed_ids}
        for ids in target_ids.items():
            removed_pose, target_pose = graph.poses[graph.find_indices(np.array(ids))]
            if self._on_merge is not None:
                self._on_merge(*ids, np.linalg.solve(target_pose, removed_pose))
            self._map.store.remove_keyframe(ids[0])
            self._calibrations.remove_keyframe(ids[0])
        graph.merge_nodes(target_ids)


def _compute_std_rad(record: KeyframeRecord, noise_px: float) -> float:
    return max(noise_px, _MIN_NOISE_PX) / record.focal_px
