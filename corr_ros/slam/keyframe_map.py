"""The map: a pose graph, its keyframes' data, and the index for place recognition."""

from dataclasses import dataclass, field

import numpy as np

from corr_ros.core.keyframes import SegmentState, compute_positions, has_known_depth
from corr_ros.core.types import View
from corr_ros.geometry.arrays import Float32s, Floats
from corr_ros.geometry.similarities import transform_points
from corr_ros.slam.keyframe_store import KeyframeData, KeyframeStore
from corr_ros.slam.place_recognition import DESCRIPTOR_BYTES, PlaceIndex
from corr_ros.slam.pose_graph import PoseGraph

_CLOUD_MAX_RELATIVE_STD = 0.05


@dataclass(frozen=True, slots=True, eq=False)
class MapAlignment:
    """Where a segment of the odometry lies in the map. It is replaced, and never modified."""

    segment: SegmentState
    map_from_segment: Floats  # (4, 4) similarity
    is_localised: bool  # False: the segment is not connected to the map, and the pose is unverified


@dataclass(eq=False)
class KeyframeMap:
    """The map frame is the odometry's world frame at the first keyframe."""

    graph: PoseGraph = field(default_factory=PoseGraph)
    store: KeyframeStore = field(default_factory=KeyframeStore)
    index: PlaceIndex = field(default_factory=PlaceIndex)
    next_keyframe_id: int = 0
    loaded_count: int = 0  # the first nodes are those of a map file
    ros_map_from_map: Floats | None = None  # (4, 4): set by the first node that uses the map

    def add_keyframe_data(self, keyframe_id: int, view: View, data: KeyframeData) -> None:
        """Store `data`, and index it unless the keyframe is redundant."""
        self.store.add_keyframe(keyframe_id, view, data)
        if data.image:
            descriptors = np.frombuffer(data.descriptors, np.uint8).reshape(-1, DESCRIPTOR_BYTES)
            self.index.add_keyframe(keyframe_id, descriptors)

    def compute_point_cloud(self, max_keyframe_count: int | None = None) -> Float32s:
        """Return the (N, 3) landmarks of well-known depth in the map frame, each once.

        They are those of the reference component.
        `max_keyframe_count` limits the cost, by using evenly spaced keyframes.
        """
        nodes = self.graph.nodes[self.graph.find_mapped_nodes()]
        stride = -(-len(nodes) // max_keyframe_count) if max_keyframe_count else 1
        positions, landmark_ids = [np.zeros((0, 3), np.float32)], [np.zeros(0, np.int64)]
        for node in nodes[:: max(stride, 1)]:
            points = self.store.read_points(node["keyframe_id"])
            points = points[has_known_depth(points, _CLOUD_MAX_RELATIVE_STD)]
            points = points[~np.isin(points["landmark_id"], np.concatenate(landmark_ids[-2:]))]
            in_map = transform_points(node["map_from_camera"], compute_positions(points))
            positions.append(in_map.astype(np.float32))
            landmark_ids.append(points["landmark_id"].copy())
        first_rows = np.unique(np.concatenate(landmark_ids), return_index=True)[1]
        return np.asarray(np.concatenate(positions)[first_rows])
