"""The files, settings and scores of a rendered survey flight."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from corr_ros.benchmarks.rendered_flights import add_start_prior
from corr_ros.benchmarks.table import Cell
from corr_ros.core.config import update_config
from corr_ros.evaluation.fix_scores import LocalisedFlight, compute_wrong_fix_threshold_m
from corr_ros.geometry.arrays import Floats
from corr_ros.io.formats.fixes import FixRow
from corr_ros.localisation.geo_map import GeoMap
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.simulation.imu import START_STAMP_NS
from corr_ros.simulation.map_file import write_dem, write_map
from corr_ros.simulation.survey_flight import MOUNTING, SurveyFlight

SCORE_COLUMNS = [
    "Frames with a position %",
    "Median px",
    "95% px",
    "Worst over water m",
    "Inside 95% region %",
    "Fixes",
    "Wrong fixes",
]


def write_flight_files(
    flight: SurveyFlight, directory: Path, config: PipelineConfig
) -> PipelineConfig:
    """Write the map and DEM of `flight` to `directory`, and return `config` set to use them."""
    settings = {
        "localiser.map": str(write_map(directory / "map.tif", flight.mapped)),
        "localiser.dem": str(write_dem(directory / "dem.tif", flight.mapped)),
        "localiser.cache": str(directory),
        "localiser.map_error_m": 0.0,  # the rendered map's geo-reference is exact
        "odometry.mode": "mono",
        "odometry.max_lost_s": 120.0,
        "ros.mounting": MOUNTING,
    }
    return add_start_prior(update_config(config, settings), flight.compute_pose(0))


def attach_ground_truth(
    flight: SurveyFlight, rows: Sequence[FixRow], geo_map: GeoMap
) -> LocalisedFlight:
    xy_m = np.array([flight.compute_pose(time_s)[:2, 3] for time_s in _list_times_s(rows)])
    return LocalisedFlight.from_rows(rows, geo_map, geo_map.to_degrees(xy_m))


def score_flight(flight: SurveyFlight, rows: Sequence[FixRow], map_path: str) -> list[Cell]:
    """Return the `SCORE_COLUMNS` of `rows`, from the first position. Pixels are over land."""
    with closing(GeoMap(map_path)) as geo_map:
        localised = attach_ground_truth(flight, rows, geo_map)
    summary = localised.compute_summary(compute_wrong_fix_threshold_m(geo_map))
    errors_m, is_over_water = localised.errors_m, flight.is_over_water(_list_times_s(rows))
    has_position = np.isfinite(errors_m)
    return [
        100 * float(has_position[has_position.argmax() :].mean()),
        *np.nanpercentile(errors_m[~is_over_water] / geo_map.pixel_m, [50, 95]).tolist(),
        float(errors_m[is_over_water].max()) if has_position[is_over_water].all() else "-",
        100 * summary["inside_95"],
        summary["fixes"],
        summary["wrong_fixes"],
    ]


def _list_times_s(rows: Sequence[FixRow]) -> Floats:
    return np.array([(row.stamp_ns - START_STAMP_NS) / 1e9 for row in rows])
