"""The odometry's poses of all frames, corrected by the optimised poses of the keyframes."""

from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from corr_ros.core.keyframes import SegmentState
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.pose_arrays import interpolate_poses
from corr_ros.geometry.similarities import compute_scales, remove_scales, transform_points
from corr_ros.metrics.trajectory import Trajectory, align_positions
from corr_ros.slam.pose_graph import PoseGraph

_MIN_CORRECTION_DEVIATIONS = 2.0


class Anchor(NamedTuple):
    """Relates the odometry's segment at one time to a keyframe of the map."""

    stamp_ns: int
    keyframe_id: int
    keyframe_from_segment: Floats  # (2, 4, 4): for the frames up to `stamp_ns`, and for later ones
    position_noise: float = 0.0  # the translation that shifts the image by the tracking noise


class TrajectoryLog:
    """Poses and anchors by segment, at 140 bytes per frame."""

    def __init__(self) -> None:
        self._frames: dict[int, tuple[array[int], array[float]]] = {}
        self._world_from_segments: dict[int, Floats] = {}
        self._anchors: dict[int, list[Anchor]] = defaultdict(list)
        self._merges: dict[int, tuple[int, Floats]] = {}

    def add_frame(self, segment: SegmentState, stamp_ns: int, world_from_camera: Floats) -> None:
        """Append a tracked frame."""
        stamps_ns, poses = self._frames.setdefault(segment.segment_id, (array("q"), array("d")))
        stamps_ns.append(stamp_ns)
        poses.frombytes(segment.transform_pose(world_from_camera).tobytes())
        self._world_from_segments[segment.segment_id] = segment.world_from_segment

    def add_anchor(self, segment_id: int, anchor: Anchor) -> None:
        """Append `anchor`, which is later than the segment's other ones."""
        self._anchors[segment_id].append(anchor)

    def add_merge(self, keyframe_id: int, target_id: int, target_from_keyframe: Floats) -> None:
        """Note that a keyframe has been replaced by the keyframe `target_id`."""
        self._merges[keyframe_id] = target_id, target_from_keyframe

    def compute_trajectory(self, graph: PoseGraph) -> Trajectory:
        """Return the frames' poses in the map frame.

        If `graph` has a loaded map, segments that are not connected to it are omitted. Otherwise
        a segment without anchors continues from the preceding one, as in the odometry, and a
        segment whose correction is not significant keeps the odometry's relative poses.
        """
        loaded_ids = graph.nodes["component_id"][graph.nodes["is_fixed"]]
        all_stamps_ns, all_poses = [np.zeros(0, np.int64)], [np.zeros((0, 4, 4))]
        map_from_world = np.eye(4)
        for segment_id, (stamps, values) in self._frames.items():
            stamps_ns, poses = np.array(stamps), np.array(values).reshape(-1, 4, 4)
            anchors = [self._resolve_merge(anchor) for anchor in self._anchors.get(segment_id, [])]
            nodes = graph.nodes[graph.find_indices(np.array([a.keyframe_id for a in anchors]))]
            if len(loaded_ids) and not np.isin(nodes["component_id"], loaded_ids).any():
                continue
            world_from_segment = self._world_from_segments[segment_id]
            if anchors:
                offsets = np.array([anchor.keyframe_from_segment for anchor in anchors])
                corrections = nodes["map_from_camera"][:, None] @ offsets
                anchor_stamps_ns = np.array([anchor.stamp_ns for anchor in anchors])
                corrected = _correct_poses(stamps_ns, poses, anchor_stamps_ns, corrections)
                noises = compute_scales(corrections[:, 0]) * [a.position_noise for a in anchors]
                uncorrected = remove_scales(corrections[0, 0] @ poses)
                is_corrected = len(loaded_ids) or _is_significant(
                    uncorrected, corrected, float(np.median(noises)), not graph.is_metric
                )
                all_poses.append(corrected if is_corrected else uncorrected)
                map_from_world = corrections[-1, 1] @ np.linalg.inv(world_from_segment)
            else:
                all_poses.append(remove_scales(map_from_world @ world_from_segment @ poses))
            all_stamps_ns.append(stamps_ns)
        return Trajectory(np.concatenate(all_stamps_ns), np.concatenate(all_poses), graph.is_metric)

    def _resolve_merge(self, anchor: Anchor) -> Anchor:
        if anchor.keyframe_id not in self._merges:
            return anchor
        target_id, target_from_keyframe = self._merges[anchor.keyframe_id]
        offsets = target_from_keyframe @ anchor.keyframe_from_segment
        return anchor._replace(keyframe_id=target_id, keyframe_from_segment=offsets)


def _is_significant(
    poses: Floats, corrected_poses: Floats, position_noise: float, with_scale: bool
) -> bool:
    """Return whether the two (N, 4, 4) paths differ in shape by more than the noise explains.

    A smaller correction fits the systematic errors of the camera as much as it removes drift.
    """
    positions, corrected = poses[:, :3, 3], corrected_poses[:, :3, 3]
    pose, scale = align_positions(positions, corrected, with_scale)
    squared_errors = np.square(transform_points(pose, scale * positions) - corrected).sum(axis=1)
    return bool(np.sqrt(squared_errors.mean()) > _MIN_CORRECTION_DEVIATIONS * position_noise)


def _correct_poses(
    stamps_ns: Array, poses: Floats, anchor_stamps_ns: Array, corrections: Floats
) -> Floats:
    """Return `poses` under the (K, 2, 4, 4) `corrections`, interpolated between two anchors."""
    following = np.searchsorted(anchor_stamps_ns, stamps_ns)
    before, after = np.maximum(following - 1, 0), np.minimum(following, len(corrections) - 1)
    durations_ns = np.maximum(anchor_stamps_ns[after] - anchor_stamps_ns[before], 1)
    fractions = (stamps_ns - anchor_stamps_ns[before]) / durations_ns
    fractions = np.where(before == after, following == 0, fractions)
    start, end = (
        remove_scales(each @ poses) for each in (corrections[before, 1], corrections[after, 0])
    )
    return interpolate_poses(start, end, fractions)
