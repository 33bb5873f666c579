"""A rendered 20 km flight over hills and a lake, with dead reckoning between map fixes."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from corr_ros.benchmarks.survey_flights import SCORE_COLUMNS, score_flight, write_flight_files
from corr_ros.benchmarks.table import Table
from corr_ros.core.config import update_config
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.io.formats.fixes import FixRow
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.locate import Localiser
from corr_ros.simulation.flight import create_drone_camera
from corr_ros.simulation.imu import SimulatedImu
from corr_ros.simulation.survey_flight import BASE_FROM_CAMERA, SurveyFlight

_SEED, _DURATION_S, _LEG_COUNT, _WATER_DURATION_S, _RATE_HZ = 100, 800.0, 5, 60.0, 3.0
_SETTINGS = {"localiser.fix_interval_s": 1.0}


def run(data: Path, config: PipelineConfig) -> Iterator[Table]:
    flight = SurveyFlight.from_seed(_SEED, _DURATION_S, _LEG_COUNT, _WATER_DURATION_S)
    with tempfile.TemporaryDirectory(prefix="corr_ros-") as directory:
        config = write_flight_files(flight, Path(directory), update_config(config, _SETTINGS))
        rows_by_source = _localise_flight(flight, config)
        table_rows = [
            [source, *score_flight(flight, rows, config.localiser.map)]
            for source, rows in rows_by_source.items()
        ]
    yield Table("20 km, with 60 s over water", ["Dead reckoning", *SCORE_COLUMNS], table_rows)


def _localise_flight(flight: SurveyFlight, config: PipelineConfig) -> dict[str, list[FixRow]]:
    """Run one localiser with an IMU and one with drifting odometry, on the same images."""
    frames = flight.render_frames(create_drone_camera(), _RATE_HZ, SimulatedImu(seed=_SEED))
    odometry = flight.simulate_odometry(_RATE_HZ, _SEED)
    auxiliary = AuxiliaryMeasurements(base_from_camera=BASE_FROM_CAMERA)
    rows: dict[str, list[FixRow]] = {"IMU": [], "Simulated odometry": []}
    with Localiser(config=config) as with_imu, Localiser(config=config) as with_odometry:
        for frame, odom_from_base in zip(frames, odometry, strict=True):
            with_odometry.add_odometry(frame.view.stamp_ns, odom_from_base)
            locations = (
                with_imu.step(frame, auxiliary),
                with_odometry.step(replace(frame, imu=None), auxiliary),
            )
            for source_rows, location in zip(rows.values(), locations, strict=True):
                assert location is not None
                source_rows.append(FixRow.from_location("", location))
    return rows
