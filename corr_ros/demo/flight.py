"""The drone demo: a rendered flight without GPS, played to the localiser node."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from corr_ros.benchmarks.ros.flight import play_flight
from corr_ros.benchmarks.survey_flights import attach_ground_truth, write_flight_files
from corr_ros.core.config import update_config
from corr_ros.evaluation.fix_scores import compute_wrong_fix_threshold_m
from corr_ros.evaluation.reports.html import Report
from corr_ros.evaluation.reports.locate import build_locate_report
from corr_ros.localisation.geo_map import GeoMap
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.ros.tools.node_harness import NodeHarness
from corr_ros.simulation.flight import create_drone_camera
from corr_ros.simulation.imu import SimulatedImu
from corr_ros.simulation.survey_flight import SurveyFlight

_DURATION_S, _WATER_DURATION_S, _RATE_HZ = 40.0, 4.0, 1.0
_SETTINGS = {"localiser.fix_interval_s": 0.5, "input.imu_timeout_ms": 5000, "ros.publish_tf": False}


def run_flight_demo(
    harness: NodeHarness,
    directory: Path,
    config: PipelineConfig,
    log_progress: Callable[[str], object],
) -> Report:
    log_progress("Rendering a flight over hills and a lake, and a map from another season")
    flight = SurveyFlight.from_seed(0, _DURATION_S, 1, _WATER_DURATION_S)
    config = write_flight_files(flight, directory, update_config(config, _SETTINGS))
    frames = list(flight.render_frames(create_drone_camera((320, 240)), _RATE_HZ, SimulatedImu()))
    log_progress("Playing the flight, with a map search for each frame")
    rows = play_flight(harness, frames, config, ["localiser"], is_real_time=False).rows
    with closing(GeoMap(config.localiser.map)) as geo_map:
        localised = attach_ground_truth(flight, rows, geo_map)
        subtitle = (
            "A rendered flight without GPS over hills, on a map from another season. Views "
            "of the lake cannot be fixed, so the IMU provides their positions."
        )
        summary = localised.compute_summary(compute_wrong_fix_threshold_m(geo_map))
        return build_locate_report(localised, summary, geo_map, subtitle)
