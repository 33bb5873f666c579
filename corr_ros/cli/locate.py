"""`corr-ros locate`: localise a downward camera's recording on a map, and write the results."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from corr_ros.cli import options
from corr_ros.cli.main import EXIT_INTERRUPTED
from corr_ros.cli.map_options import add_map_options
from corr_ros.cli.signals import defer_interrupt
from corr_ros.errors import CalibrationError, InputError

if TYPE_CHECKING:
    from corr_ros.evaluation.reports.locate import OverlaySampler
    from corr_ros.io.formats.fixes import FixRow, FixWriter
    from corr_ros.io.ground_truth.gnss import GnssGroundTruth
    from corr_ros.io.readers.base import Source
    from corr_ros.localisation.geo_map import GeoMap
    from corr_ros.pipelines.locate import Localiser
    from corr_ros.pipelines.locate_sensors import RecordedSensors

_SHORTCUTS = (
    (
        "--start",
        "localiser.start",
        "LAT,LON[,HEIGHT[,HEADING]]",
        "write --start=-33.9,... if south",
    ),
    ("--attitude", "localiser.attitude_topic", "TOPIC", "a bag's Imu topic"),
    ("--height", "localiser.height_topic", "TOPIC", "a bag's Range or Float64 topic"),
    ("--gnss", "navigation.gnss_topic", "TOPIC", "a bag's NavSatFix topic, to guide the search"),
    ("--heading", "navigation.heading_topic", "TOPIC", "a bag's Float64 topic of a compass"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    add_map_options(parser)
    for shortcut in _SHORTCUTS:
        options.add_shortcut(parser, *shortcut)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="output directory"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results in DIR")
    parser.add_argument(
        "--truth",
        default="",
        metavar="WHERE",
        help="for scoring only: a NavSatFix topic, or a table of file, latitude_deg, longitude_deg",
    )
    parser.add_argument(
        "--wrong-m",
        type=float,
        metavar="M",
        help="the error above which a fix is wrong (default: 15 map pixels, at least 10 m)",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    options.add_config_options(parser)


def run(args: argparse.Namespace) -> int:
    from corr_ros.core.config import update_config
    from corr_ros.evaluation.reports.locate import OverlaySampler
    from corr_ros.io.formats.fixes import FixWriter, check_fixes_directory
    from corr_ros.io.ground_truth.gnss import read_gnss_ground_truth
    from corr_ros.io.outputs import lock_output_directory
    from corr_ros.io.sources import open_source
    from corr_ros.pipelines.config import PipelineConfig
    from corr_ros.pipelines.locate import INDEX_FILE_NAME, Localiser
    from corr_ros.pipelines.locate_sensors import RecordedSensors
    from corr_ros.pipelines.settings_file import serialise_config

    config = options.resolve_config(args, PipelineConfig())
    if not config.localiser.map:
        raise InputError("--map must name a georeferenced raster")
    if args.wrong_m is not None and not 0 < args.wrong_m < math.inf:
        raise InputError(f"--wrong-m is {args.wrong_m:g}; expected a positive distance in metres")
    check_fixes_directory(args.output, args.overwrite)
    with open_source(args.source, config.input) as source, lock_output_directory(args.output):
        if source.source_type == "images":  # consecutive photos may be any distance apart
            every_frame_config = update_config(PipelineConfig(), {"localiser.fix_interval_s": 0})
            config = options.resolve_config(args, every_frame_config)
        source.mounting = config.ros.camera_mounting
        _check_camera(source)
        ground_truth = read_gnss_ground_truth(args.truth, source) if args.truth else None
        sensors = RecordedSensors(source, config)
        index_file = None if config.localiser.cache else args.output / INDEX_FILE_NAME
        with Localiser(config=config, index_file=index_file) as localiser:
            writer, is_complete = (
                FixWriter(args.output, serialise_config(config), args.overwrite),
                False,
            )
            overlays = OverlaySampler(localiser.geo_map)
            try:
                with closing(writer), defer_interrupt() as stop_event:
                    for row in _locate_frames(source, localiser, sensors, overlays, args.quiet):
                        writer.write_row(row)
                        if stop_event.is_set():
                            break
                    else:
                        is_complete = True
            finally:
                if writer.rows:
                    _write_summary_and_report(
                        args,
                        source,
                        localiser.geo_map,
                        writer,
                        overlays,
                        ground_truth,
                        sensors.notes,
                        is_complete,
                    )
    return 0 if is_complete else EXIT_INTERRUPTED


def _check_camera(source: "Source") -> None:
    """Reject an uncalibrated `source` before the map is indexed, which can take a minute."""
    from itertools import islice

    view = None
    for frame in islice(source, 30):  # a bag's first CameraInfo may follow its first images
        if (view := frame.view).camera is not None:
            return
    if view is None:
        raise InputError(f"{source.path}: no frame could be read; {source.last_drop_reason}")
    cause = view.camera_fault or "the source has none"
    raise CalibrationError(f"a position needs the camera's calibration (--camera FILE): {cause}")


def _locate_frames(
    source: "Source",
    localiser: "Localiser",
    sensors: "RecordedSensors",
    overlays: "OverlaySampler",
    is_quiet: bool,
) -> Iterator["FixRow"]:
    from tqdm import tqdm

    from corr_ros.core.types import Failure
    from corr_ros.io.formats.fixes import FixRow

    interval_s = 0.1 if sys.stderr.isatty() else 10
    items = tqdm(
        source.read_all_items(),
        total=len(source),
        unit="frame",
        disable=is_quiet,
        mininterval=interval_s,
    )
    for name, frame in items:
        if isinstance(frame, Failure):
            yield FixRow(name, stamp_ns=frame.stamp_ns, reason=frame.reason)
            continue
        started_s = time.perf_counter()
        reason, measurements = (
            "its stamp is repeated or late",
            sensors.update_localiser(localiser, frame.view),
        )
        try:
            location = localiser.step(frame, measurements)
        except InputError as error:
            location, reason = None, str(error)
        dropped_row = FixRow(name, stamp_ns=frame.view.stamp_ns, reason=reason)
        row = dropped_row if location is None else FixRow.from_location(name, location)
        yield row._replace(time_ms=round(1e3 * (time.perf_counter() - started_s), 1))
        if location is not None:
            sensors.record_warning(name, location.warning)
        if location and location.method:
            overlays.add_fix(name, frame, location)


def _write_summary_and_report(
    args: argparse.Namespace,
    source: "Source",
    geo_map: "GeoMap",
    writer: "FixWriter",
    overlays: "OverlaySampler",
    ground_truth: "GnssGroundTruth | None",
    sensor_notes: list[str],
    is_complete: bool,
) -> None:
    import numpy as np

    from corr_ros.evaluation.fix_scores import LocalisedFlight, compute_wrong_fix_threshold_m
    from corr_ros.evaluation.reports.html import write_report
    from corr_ros.evaluation.reports.locate import (
        build_locate_report,
        count_rejection_reasons,
        format_summary_fields,
    )
    from corr_ros.io.files import read_text
    from corr_ros.io.formats import fixes
    from corr_ros.io.outputs import CONFIG_FILE, REPORT_FILE

    rows, settings = writer.rows, read_text(args.output / CONFIG_FILE)
    flight = LocalisedFlight.from_rows(
        rows, geo_map, ground_truth.get_positions_deg(rows) if ground_truth else None
    )
    summary = flight.compute_summary(args.wrong_m or compute_wrong_fix_threshold_m(geo_map))
    summary |= {"has_times": source.source_type != "images", "is_complete": is_complete}
    warnings = source.format_notes() + sensor_notes
    warnings += [f"stopped after {len(rows)} frames"] * (not is_complete)
    if ground_truth and (missing_count := int(np.isnan(flight.true_xy_m[:, 0]).sum())):
        warnings.append(f"{args.truth} has no position for {missing_count} of {len(rows)} frames")
    writer.write_aggregates(summary)
    subtitle = f"{source.path} on {geo_map.path}"
    report = build_locate_report(
        flight, summary, geo_map, subtitle, warnings, settings, overlays.images
    )
    write_report(args.output / REPORT_FILE, report)
    for warning in warnings:
        print(f"corr-ros locate: {warning}", file=sys.stderr)
    if not args.quiet:
        lines = [
            *format_summary_fields(summary),
            *((f"No fix ({n}x)", reason) for reason, n in count_rejection_reasons(flight)[:3]),
        ]
        for name, value in (
            *lines,
            ("Results", args.output / fixes.CSV_FILE),
            ("Report", args.output / REPORT_FILE),
        ):
            print(f"{name}: {value}")
