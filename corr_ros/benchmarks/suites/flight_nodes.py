"""A rendered flight at 30 Hz through the odometry and localiser nodes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from corr_ros.benchmarks.survey_flights import SCORE_COLUMNS, score_flight, write_flight_files
from corr_ros.benchmarks.table import Cell, Table
from corr_ros.core.config import update_config
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.ros.environment import POSE_PACKAGES, require_ros
from corr_ros.simulation.flight import create_drone_camera
from corr_ros.simulation.imu import SimulatedImu
from corr_ros.simulation.survey_flight import SurveyFlight

_SEED, _DURATION_S, _WATER_DURATION_S, _RATE_HZ = 101, 70.0, 5.0, 30.0
_NODE_NAMES = "localiser", "odometry"
_DIAGNOSTICS_DELAY_S = 1.5  # until the counters include the last frame


def run(data: Path, config: PipelineConfig) -> Iterator[Table]:
    require_ros(*POSE_PACKAGES)
    from corr_ros.benchmarks.ros.flight import play_flight
    from corr_ros.ros.context import spin_for
    from corr_ros.ros.tools.node_harness import open_harness

    flight = SurveyFlight.from_seed(_SEED, _DURATION_S, 1, _WATER_DURATION_S)
    frames = list(flight.render_frames(create_drone_camera(), _RATE_HZ, SimulatedImu()))
    table_rows: list[list[Cell]] = []
    with tempfile.TemporaryDirectory(prefix="corr_ros-") as directory:
        config = write_flight_files(flight, Path(directory), config)
        for name, use_imu in (("IMU and odometry", True), ("Odometry only", False)):
            run_config = update_config(config, {"navigation.use_imu": use_imu})
            with open_harness() as harness:
                played = play_flight(harness, frames, run_config, _NODE_NAMES, is_real_time=True)
                spin_for(harness.node, _DIAGNOSTICS_DELAY_S)
                frame_counts = [harness.get_status(node)["processed"] for node in _NODE_NAMES]
            rates = np.divide([*frame_counts, 100 * played.cpu_time_s], played.duration_s).tolist()
            scores = score_flight(flight, played.rows, config.localiser.map)
            table_rows.append([name, *rates, *scores])
    yield Table(
        f"A VGA camera at {_RATE_HZ:g} Hz and an IMU, for {_DURATION_S:g} s",
        ["Dead reckoning", "Localiser Hz", "Odometry Hz", "CPU %", *SCORE_COLUMNS],
        table_rows,
    )
