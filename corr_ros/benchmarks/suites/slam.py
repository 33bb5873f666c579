"""SLAM on recorded sequences: accuracy and cost, relocalisation, and false relocalisations.

CORR_ROS_ODOMETRY_PEER names the baseline as for the odometry suite; it also prints
`optimised_ate_m`.
"""

import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from corr_ros.benchmarks.odometry_run import get_ground_truth, run_baseline, run_odometry
from corr_ros.benchmarks.table import Cell, Table
from corr_ros.core.config import update_config
from corr_ros.core.types import Failure, Frame
from corr_ros.errors import MissingGroundTruthError
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import compute_rotation_angle_rad, invert_pose
from corr_ros.io.ground_truth.trajectory import GroundTruthOptions, load_ground_truth
from corr_ros.io.sources import open_source
from corr_ros.metrics.trajectory_score import score_trajectory
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.slam import Slam
from corr_ros.simulation.loops import create_corridor_sequence

_SPLIT_SEQUENCES = "7scenes_kitchen_loop", "euroc_mh01_imu", "tum_fr1_rpy_rgbd"
_MAX_ERROR_M, _MAX_ERROR_RAD = 0.05, np.radians(5)
_MAX_OVERLAP_TRAVEL_M, _MAX_OVERLAP_ANGLE_RAD = 0.5, np.radians(20)
_FALSE_ERROR_M = 0.5
_CORRIDOR_BAY_COUNT, _LOOK_ALIKE_COUNT = 5, 4
_CORRIDOR_SEEDS = 200, 300, 400  # not used to choose any threshold
_MAPPED_SEQUENCES = "7scenes_kitchen_loop", "ardrone_down", "euroc_mh01_imu", "hololens_rgbd"
_MAX_QUERY_COUNT = 90  # of each other sequence


def run(data: Path, config: PipelineConfig) -> Iterator[Table]:
    config = update_config(config, {"odometry.use_imu": False})  # the baseline has none
    Slam(config).warm_up()
    sequences = data / "sequences"
    yield _measure_accuracy(sorted(sequences.iterdir()), config)
    yield _measure_relocalisation([sequences / name for name in _SPLIT_SEQUENCES], config)
    rows = [row for seed in _CORRIDOR_SEEDS for row in _query_corridor_map(seed, config)]
    rows += [_query_recorded_map(sequences / name, config) for name in _MAPPED_SEQUENCES]
    yield Table("False relocalisations", ["Map", "Queries", "Count", "Correct", "False"], rows)


def build_map(frames: Iterable[Frame], config: PipelineConfig) -> Slam:
    """Return a `Slam` that has processed `frames` and optimised its map."""
    slam = Slam(config)
    for frame in frames:
        slam.step(frame)
    slam.close()
    slam.compute_trajectory()
    return slam


def _measure_accuracy(directories: Sequence[Path], config: PipelineConfig) -> Table:
    rows: list[list[Cell]] = []
    for directory in directories:
        source = open_source(directory, config.input, "auto")
        try:
            ground_truth = load_ground_truth(source, config.input, GroundTruthOptions()).trajectory
        except MissingGroundTruthError:
            continue
        frames, start_s = list(source), time.process_time()
        slam = build_map(frames, config)
        cpu_ms = 1e3 * (time.process_time() - start_s) / len(frames)
        stamps_ns = [frame.view.stamp_ns for frame in frames]
        ate_m = score_trajectory(slam.compute_trajectory(), ground_truth, stamps_ns).metrics[
            "ate_m"
        ]
        odometry_ate_m = run_odometry(frames, ground_truth, config).score.metrics["ate_m"]
        baseline_ate_m, baseline_cpu_ms = run_baseline(directory, ("optimised_ate_m", "cpu_ms"))
        rows.append(
            [
                directory.name,
                ate_m,
                odometry_ate_m,
                baseline_ate_m,
                cpu_ms,
                baseline_cpu_ms / cpu_ms,
            ]
        )
    columns = "ATE m", "Odometry ATE m", "Baseline ATE m", "CPU ms", "Baseline's CPU over ours"
    return Table("SLAM on recorded sequences", ["Sequence", *columns], rows)


def _measure_relocalisation(directories: Sequence[Path], config: PipelineConfig) -> Table:
    """Map the first half of each sequence, and localise the second half: tracked, and singly.

    The reference is the trajectory of the whole sequence, which is more precise than the ground
    truth and needs no alignment.
    """
    rows: list[list[Cell]] = []
    for directory in directories:
        frames = list(open_source(directory, config.input, "auto"))
        reference = build_map(frames, config).compute_trajectory().world_from_camera
        half = len(frames) // 2
        indices = [
            i for i in range(half, len(frames)) if _has_overlap(reference[i], reference[:half])
        ]
        for pruner in ("gms", "lmcnet"):
            own_config = update_config(config, {"pruner.method": pruner})
            with tempfile.TemporaryDirectory() as temporary_directory:
                path = Path(temporary_directory, "map")
                build_map(frames[:half], own_config).save_map(path)
                tracker, tracked = Slam(own_config, path), []
                for frame in frames[half:]:
                    tracker.step(frame)
                    tracked.append(tracker.map_from_camera)
                start_s = time.process_time()
                (slam := Slam(own_config, path)).step(frames[indices[0]])
                cold_start_ms = 1e3 * (time.process_time() - start_s)
            single = [slam.relocalise(frames[i]) for i in indices]
            percentages = (
                100 * sum(map(_is_accurate, poses, reference[indices])) / len(indices)
                for poses in ([tracked[i - half] for i in indices], single)
            )
            rows.append([directory.name, pruner, len(indices), *percentages, cold_start_ms])
    columns = "Pruner", "Overlapping frames", "Tracked %", "Single images %", "Cold start CPU ms"
    return Table("Localised within 5 cm and 5°", ["Sequence", *columns], rows)


def _query_corridor_map(seed: int, config: PipelineConfig) -> Iterator[list[Cell]]:
    """Yield a row for another walk in the mapped corridor, and for each with other posters."""
    corridor = create_corridor_sequence(_CORRIDOR_BAY_COUNT, "rgbd", seed, seed)
    slam = build_map(corridor, config)
    map_from_world = invert_pose(corridor.get_world_from_camera(0))
    for offset in range(_LOOK_ALIKE_COUNT + 1):
        walk = create_corridor_sequence(
            _CORRIDOR_BAY_COUNT, "mono", seed + offset, seed + offset + 1
        )
        poses = None if offset else map_from_world @ get_ground_truth(walk).world_from_camera
        name = f"look-alike corridor {seed + offset}" if offset else "the same corridor"
        yield [f"corridor {seed}", name, *_count_results(slam, walk, poses)]


def _query_recorded_map(directory: Path, config: PipelineConfig) -> list[Cell]:
    """Return the row for the images of the sequences that were recorded elsewhere."""

    def generate_frames() -> Iterator[Frame]:
        location = directory.name.rpartition("_")[0]
        for other in sorted(directory.parent.iterdir()):
            if not other.name.startswith(location):
                frames = list(open_source(other, config.input, "mono"))
                count = min(len(frames), _MAX_QUERY_COUNT)
                yield from (frames[i * len(frames) // count] for i in range(count))

    slam = build_map(open_source(directory, config.input, "auto"), config)
    return [directory.name, "other sequences", *_count_results(slam, generate_frames(), None)]


def _count_results(slam: Slam, frames: Iterable[Frame], poses: Floats | None) -> list[int]:
    """Return the numbers of queries, of results that agree with `poses`, and of other results."""
    query_count = correct_count = false_count = 0
    for index, frame in enumerate(frames):
        pose, query_count = slam.relocalise(frame), query_count + 1
        if not isinstance(pose, Failure):
            is_correct = poses is not None and _is_accurate(pose, poses[index], _FALSE_ERROR_M)
            correct_count, false_count = correct_count + is_correct, false_count + (not is_correct)
    return [query_count, correct_count, false_count]


def _has_overlap(pose: Floats, mapped_poses: Floats) -> bool:
    is_near = np.linalg.norm(mapped_poses[:, :3, 3] - pose[:3, 3], axis=1) < _MAX_OVERLAP_TRAVEL_M
    return bool(
        (is_near & (mapped_poses[:, :3, 2] @ pose[:3, 2] > np.cos(_MAX_OVERLAP_ANGLE_RAD))).any()
    )


def _is_accurate(
    pose: Floats | Failure | None, expected: Floats, max_error_m: float = _MAX_ERROR_M
) -> bool:
    if not isinstance(pose, np.ndarray):
        return False
    error = invert_pose(expected) @ pose
    is_aligned = compute_rotation_angle_rad(error[:3, :3]) < _MAX_ERROR_RAD
    return bool(is_aligned and np.linalg.norm(error[:3, 3]) < max_error_m)
