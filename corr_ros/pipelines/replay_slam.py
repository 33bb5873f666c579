"""The SLAM results of a replay: the optimised trajectory, the map and the point cloud."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corr_ros.geometry.arrays import Array
from corr_ros.io.formats.slam_map import write_point_cloud
from corr_ros.io.formats.trajectories import write_trajectory
from corr_ros.io.results import SLAM_CLOUD_FILE, SLAM_MAP_FILE, SLAM_TRAJECTORY_FILE
from corr_ros.metrics.trajectory import Trajectory
from corr_ros.pipelines.slam import Slam


@dataclass(frozen=True, eq=False)
class SlamResult:
    """What the summary and the report show of a finished SLAM run."""

    trajectory: Trajectory  # in the map frame
    loop_stamps_ns: Array  # (L, 2): the older and the newer keyframe of each loop in this run
    summary_fields: dict[str, Any]

    @classmethod
    def from_slam(cls, slam: Slam) -> "SlamResult":
        """Optimise the map of `slam`, and collect its results."""
        trajectory, graph = slam.compute_trajectory(), slam.backend.map.graph
        ends = graph.find_indices(graph.edges["keyframe_ids"][graph.edges["is_loop"]])
        loaded_count = slam.backend.map.loaded_count
        loop_stamps_ns = graph.nodes["stamp_ns"][ends[ends.min(axis=1) >= loaded_count]]
        summary_fields = {
            "poses": len(trajectory),
            "keyframes": int((~graph.nodes["is_redundant"]).sum()),
            "loaded_keyframes": loaded_count,
            "components": len(set(graph.nodes["component_id"].tolist())),
            "loops": len(loop_stamps_ns),
            "is_metric": trajectory.is_metric,
        }
        return cls(trajectory, loop_stamps_ns, summary_fields)


def write_slam_results(directory: Path, slam: Slam) -> SlamResult:
    """Write the trajectory, the map and the point cloud of `slam` into `directory`."""
    result = SlamResult.from_slam(slam)
    if not slam.backend.has_keyframes:  # the map of an overwritten run
        (directory / SLAM_MAP_FILE).unlink(missing_ok=True)
    slam.save_map(directory / SLAM_MAP_FILE)
    write_trajectory(directory / SLAM_TRAJECTORY_FILE, result.trajectory)
    write_point_cloud(directory / SLAM_CLOUD_FILE, slam.compute_point_cloud())
    return result
