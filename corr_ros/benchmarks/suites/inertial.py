"""Odometry with and without the IMU on recorded sequences, complete and with blank seconds.

CORR_ROS_INERTIAL_PEER may name a baseline command. It receives a sequence's directory and `mono` or
`stereo`, and prints the left camera's poses in the TUM format, with a comment `# cpu_ms=VALUE`.
"""

import math
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from corr_ros.benchmarks.inertial_run import (
    build_final_trajectory,
    measure_accuracy,
    measure_metric_delay_s,
    measure_tilt_error_deg,
)
from corr_ros.benchmarks.odometry_run import blank_frames, run_odometry
from corr_ros.benchmarks.table import Cell, Table
from corr_ros.core.config import update_config
from corr_ros.core.types import Frame
from corr_ros.errors import InputError, MissingGroundTruthError
from corr_ros.io.formats.trajectories import read_trajectory
from corr_ros.io.ground_truth.trajectory import GroundTruthOptions, load_ground_truth
from corr_ros.io.sources import open_source
from corr_ros.metrics.trajectory import Trajectory
from corr_ros.metrics.trajectory_score import score_trajectory
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.odometry import Odometry

_BLANK_S = 1.0
_BLANK_START_FRACTIONS = np.linspace(0.3, 0.85, 10)  # of the frames; earlier, mono has no scale
_ACCURACY_COLUMNS = "Rigid ATE m", "Scale-fitted ATE m", "Scale error %", "Metric after s", "Tilt °"


def run(data: Path, config: PipelineConfig) -> Iterator[Table]:
    Odometry(config).warm_up()
    rows: list[list[Cell]] = []
    blank_rows: list[list[Cell]] = []
    for directory, sensor, frames, ground_truth in _load_sequences(data, config):
        mode_config = update_config(config, {"odometry.mode": sensor})
        interval_s = (frames[1].view.stamp_ns - frames[0].view.stamp_ns) / 1e9
        for name, use_imu in (("with IMU", True), ("without IMU", False)):
            run_config = update_config(mode_config, {"odometry.use_imu": use_imu})
            result = run_odometry(frames, ground_truth, run_config, interval_s)
            accuracy = measure_accuracy(build_final_trajectory(result), ground_truth)
            state = measure_metric_delay_s(result), measure_tilt_error_deg(result)
            # The baseline also runs without pauses, in which the caches would go cold.
            costs = result.latency_ms, run_odometry(frames, ground_truth, run_config).cpu_ms
            rows.append([directory.name, sensor, name, *accuracy, *state, *costs])
        if command := os.environ.get("CORR_ROS_INERTIAL_PEER"):
            estimate, cpu_ms = _run_baseline(command, directory, sensor)
            accuracy = measure_accuracy(estimate, ground_truth)
            delay_s = (estimate.stamps_ns[0] - frames[0].view.stamp_ns) / 1e9
            values = *accuracy, delay_s, math.nan, math.nan, cpu_ms
            rows.append([directory.name, sensor, "baseline", *values])
        errors = _measure_blank_errors(frames, ground_truth, mode_config)
        blank_rows.append([directory.name, sensor, *errors])
    columns = "Sequence", "Sensor", "Method", *_ACCURACY_COLUMNS, "Latency ms", "CPU ms"
    yield Table("Visual-inertial odometry", columns, rows)
    yield Table(
        f"{_BLANK_S:g} s blank, at each of {len(_BLANK_START_FRACTIONS)} positions",
        ["Sequence", "Sensor", "Blank frames with a pose %", "Resets", "Largest error m"],
        blank_rows,
    )


def _load_sequences(
    data: Path, config: PipelineConfig
) -> Iterator[tuple[Path, str, list[Frame], Trajectory]]:
    """Yield each sequence with an IMU and ground truth: with its own sensor type, and as mono."""
    for directory in sorted((data / "sequences").iterdir()):
        source = open_source(directory, config.input, "auto")
        with suppress(MissingGroundTruthError):
            if next(iter(source)).imu is not None:
                ground_truth = load_ground_truth(source, config.input, GroundTruthOptions())
                frames = list(source)
                for sensor in dict.fromkeys([source.sensor, "mono"]):
                    yield directory, sensor, frames, ground_truth.trajectory


def _measure_blank_errors(
    frames: list[Frame], ground_truth: Trajectory, config: PipelineConfig
) -> tuple[float, int, float]:
    """Return the percentage of blank frames with a pose, the resets, and the largest error."""
    posed_count = blank_count = reset_count = 0
    errors_m = []
    for fraction in _BLANK_START_FRACTIONS:
        blanked = list(blank_frames(frames, _BLANK_S, fraction))
        result = run_odometry(blanked, ground_truth, config)
        has_pose = [
            bool(s.pose) for s, f in zip(result.steps, blanked, strict=True) if not f.image.any()
        ]
        posed_count, blank_count = posed_count + sum(has_pose), blank_count + len(has_pose)
        reset_count += result.resets
        errors_m += [
            np.nanmax(score_trajectory(build_final_trajectory(result), ground_truth).errors_m)
        ]
    return 100 * posed_count / blank_count, reset_count, float(max(errors_m))


def _run_baseline(command: str, directory: Path, sensor: str) -> tuple[Trajectory, float]:
    """Return the baseline's trajectory, and its CPU time per frame in milliseconds."""
    arguments = [*shlex.split(command), str(directory), sensor]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if process.returncode or not (match := re.search(r"cpu_ms=(\S+)", process.stdout)):
        raise InputError(f"CORR_ROS_INERTIAL_PEER failed on {directory}: {process.stderr[-300:]}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "baseline.tum")
        path.write_text(process.stdout, encoding="utf-8")
        return read_trajectory(path), float(match[1])
