"""SLAM at scale: a rendered 1 km loop, its effect on tracking latency, and 10,000 keyframes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from corr_ros.benchmarks.memory import read_peak_megabytes
from corr_ros.benchmarks.odometry_run import get_ground_truth, run_odometry
from corr_ros.benchmarks.suites.slam import build_map
from corr_ros.benchmarks.table import Cell, Table
from corr_ros.core.types import Frame
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.metrics.trajectory_score import score_trajectory
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.odometry import Odometry
from corr_ros.pipelines.slam import Slam
from corr_ros.simulation.calibration_errors import add_calibration_errors
from corr_ros.simulation.loops import create_ring_sequence
from corr_ros.simulation.rigs import create_gallery_sequence
from corr_ros.slam.keyframe_map import KeyframeMap
from corr_ros.slam.keyframe_store import encode_image
from corr_ros.slam.place_recognition import compute_descriptors
from corr_ros.slam.pose_graph import append_rows

_LOOP_LENGTH_M = 1000
_KEYFRAME_COUNTS = 2500, 5000, 10_000
_LATENCY_LOOP_LENGTH_M, _LATENCY_INTERVAL_S, _LATENCY_RUN_COUNT = 200, 1 / 30, 3


def run(data: Path, config: PipelineConfig) -> Iterator[Table]:
    Slam(config).warm_up()
    yield _measure_large_map(data, config)  # first, because it reads the peak memory
    yield _measure_loop(config)
    yield _measure_latency(config)


def _measure_large_map(data: Path, config: PipelineConfig) -> Table:
    """Relocalise in the gallery's map, to which keyframes of unrelated photographs are added."""
    walk = create_gallery_sequence(80, "rgbd")
    slam = build_map((walk[index] for index in range(0, len(walk), 2)), config)
    queries = [walk[index] for index in range(1, len(walk) - 2, 4)]
    photographs, rng = sorted((data / "train").rglob("*.jpg")), np.random.default_rng(0)
    keyframe_map, rows = slam.backend.map, list[list[Cell]]()
    for keyframe_count in _KEYFRAME_COUNTS:
        while len(keyframe_map.graph.nodes) < keyframe_count:
            _add_distractor(keyframe_map, photographs[rng.integers(len(photographs))], rng)
        start_s = time.process_time()
        for frame in queries:
            keyframe_map.index.find_candidates(compute_descriptors(frame.image))
        middle_s = time.process_time()
        count = sum(isinstance(slam.relocalise(frame), np.ndarray) for frame in queries)
        times_ms = 1e3 * np.diff([start_s, middle_s, time.process_time()]) / len(queries)
        rows.append([keyframe_count, *times_ms, 100 * count / len(queries), read_peak_megabytes()])
    columns = "Query CPU ms", "With verification CPU ms", "Localised %", "Peak MB"
    return Table("A large map", ["Keyframes", *columns], rows)


def _add_distractor(keyframe_map: KeyframeMap, photograph: Path, rng: np.random.Generator) -> None:
    """Append a copy of the first keyframe, 1 m further on, with a warped `photograph` as image."""
    graph, keyframe_id = keyframe_map.graph, keyframe_map.next_keyframe_id
    view, source = keyframe_map.store.views[0], np.asarray(cv2.imread(str(photograph), 0))
    scale = rng.uniform(1, 2) * max(view.size) / max(source.shape)
    warp = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)
    image = np.asarray(
        cv2.warpAffine(source, warp, view.size, borderMode=cv2.BORDER_WRAP), np.uint8
    )
    data = keyframe_map.store.read_data(0)
    data = data._replace(
        image=encode_image(image), descriptors=compute_descriptors(image).tobytes()
    )
    node, step = graph.nodes[-1:].copy(), make_pose(np.eye(3), [1, 0, 0])
    graph.add_edge((int(node["keyframe_id"][0]), keyframe_id), step, 1e-3)
    node["keyframe_id"], node["is_redundant"] = keyframe_id, False
    node["map_from_camera"] = node["map_from_camera"] @ step
    graph.nodes, keyframe_map.next_keyframe_id = append_rows(graph.nodes, node), keyframe_id + 1
    keyframe_map.add_keyframe_data(keyframe_id, view, data)


def _measure_loop(config: PipelineConfig) -> Table:
    """The closure error is that of the pose after one lap, relative to the first pose."""
    ring = create_ring_sequence(_LOOP_LENGTH_M)
    frames, ground_truth = list(ring), get_ground_truth(ring)
    odometry_run = run_odometry(frames, ground_truth, config)
    trajectory = build_map(frames, config).compute_trajectory()
    true_poses, rows = ground_truth.world_from_camera, list[list[Cell]]()
    expected = invert_pose(true_poses[0]) @ true_poses[_LOOP_LENGTH_M]
    for name, score, poses in (
        ("odometry", odometry_run.score, [pose.world_from_camera for pose in odometry_run.poses]),
        (
            "SLAM",
            score_trajectory(trajectory, ground_truth, ground_truth.stamps_ns),
            trajectory.world_from_camera,
        ),
    ):
        error_m = np.linalg.norm((invert_pose(poses[0]) @ poses[_LOOP_LENGTH_M] - expected)[:3, 3])
        rows.append([name, 100 * float(error_m) / _LOOP_LENGTH_M, score.metrics["ate_m"]])
    return Table("A rendered stereo loop of 1 km", ["Method", "Closure error %", "ATE m"], rows)


def _measure_latency(config: PipelineConfig) -> Table:
    """Time the steps from just before the end of the first lap, while the loop closes.

    Calibration errors cause enough drift for a graph optimisation and a bundle adjustment.
    """
    ring = create_ring_sequence(_LATENCY_LOOP_LENGTH_M, lap_count=1.5)
    frames = list(add_calibration_errors(ring, seed=0))
    latencies_ms: dict[str, list[float]] = {"odometry": [], "live SLAM": []}
    for name in [*latencies_ms] * _LATENCY_RUN_COUNT:
        odometry = Odometry(config) if name == "odometry" else Slam(config, is_live=True)
        with closing(odometry):
            latencies_ms[name] += _time_steps(odometry, frames)[_LATENCY_LOOP_LENGTH_M - 20 :]
    rows: list[list[Cell]] = [
        [name, *np.percentile(each, [50, 99])] for name, each in latencies_ms.items()
    ]
    return Table(
        "Latency of a step while loops close", ["Method", "Median ms", "99th percentile ms"], rows
    )


def _time_steps(odometry: Odometry, frames: Sequence[Frame]) -> list[float]:
    latencies_ms = []
    for frame in frames:
        start_s = time.perf_counter()
        odometry.step(frame)
        latencies_ms.append(1e3 * (time.perf_counter() - start_s))
        time.sleep(max(start_s + _LATENCY_INTERVAL_S - time.perf_counter(), 0))
    return latencies_ms
