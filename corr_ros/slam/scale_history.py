"""The metric scale of monocular keyframes, which later estimates of an IMU or wheels refine."""

from dataclasses import dataclass

import numpy as np

from corr_ros.core.keyframes import KeyframeRecord
from corr_ros.geometry.scale_smoothing import smooth_scales
from corr_ros.slam.pose_graph import PoseGraph


@dataclass(slots=True, eq=False)
class _ScaleEntry:
    segment_id: int
    filtered: float  # the odometry's estimate when the keyframe was added
    applied: float  # the estimate that the graph has now


class ScaleHistory:
    """Applies the smoother of the odometry's final trajectory to the graph."""

    def __init__(self) -> None:
        self._entries: dict[int, _ScaleEntry] = {}  # by keyframe ID

    def add_keyframe(self, record: KeyframeRecord, scale: float) -> None:
        """Store the metres per unit with which a metric monocular keyframe was added."""
        self._entries[record.keyframe_id] = _ScaleEntry(record.segment_id, scale, scale)

    def update_scales(self, graph: PoseGraph) -> bool:
        """Scale the nodes and the odometry's edges. Return whether `graph` needs optimisation."""
        keyframe_ids = graph.nodes["keyframe_id"]
        self._entries = {i: self._entries[i] for i in keyframe_ids.tolist() if i in self._entries}
        segments: dict[int, dict[int, _ScaleEntry]] = {}
        for keyframe_id, entry in self._entries.items():
            segments.setdefault(entry.segment_id, {})[keyframe_id] = entry
        factors = np.ones(len(keyframe_ids))
        for segment_id, entries in segments.items():
            indices = graph.find_indices(np.array([*entries]))
            filtered = np.array([entry.filtered for entry in entries.values()])
            smoothed = smooth_scales(filtered, graph.nodes["stamp_ns"][indices])
            for index, entry, scale in zip(indices, entries.values(), smoothed, strict=True):
                factors[index], entry.applied = scale / entry.applied, scale
            # A segment's ID is that of its first keyframe, whose scale may have been unknown.
            factors[graph.find_indices(segment_id) : indices[0]] = factors[indices[0]]
        factors_a, factors_b = factors[graph.find_indices(graph.edges["keyframe_ids"])].T
        ratios = np.where(graph.edges["is_link"], 1.0, factors_b / factors_a)
        graph.edges["a_from_b"][:, :3, :3] *= ratios[:, None, None]
        graph.poses[:, :3, :3] *= factors[:, None, None]
        return bool((factors != 1).any())
