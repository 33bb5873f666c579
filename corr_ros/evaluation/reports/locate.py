"""The report of `corr-ros locate`: the track over the map, and each position's uncertainty."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from corr_ros.core.estimates import Location
from corr_ros.core.types import Frame
from corr_ros.evaluation.fix_scores import LocalisedFlight
from corr_ros.evaluation.reports.html import LineChart, PathChart, Report, ReportImage
from corr_ros.localisation.geo_map import GeoMap
from corr_ros.localisation.overlay import draw_photo_over_map, render_map_overview
from corr_ros.localisation.pinhole import Undistorter

_MAP_IMAGE_SIDE_LENGTH_PX = 1200
_MAX_OVERLAY_COUNT = 8


class OverlaySampler:
    """Draws the photo over the map for a few fixes, evenly spaced over a run of any length."""

    def __init__(self, geo_map: GeoMap) -> None:
        self.images: list[ReportImage] = []
        self._geo_map, self._fix_count, self._stride = geo_map, 0, 1

    def add_fix(self, name: str, frame: Frame, location: Location) -> None:
        index, self._fix_count = self._fix_count, self._fix_count + 1
        if index == _MAX_OVERLAY_COUNT * self._stride:
            self.images, self._stride = self.images[::2], 2 * self._stride
        camera, position = frame.view.camera, location.position
        if index % self._stride or camera is None or position is None:
            return
        undistorter = Undistorter(camera, frame.view.size)
        overlay = draw_photo_over_map(
            self._geo_map, frame.image, undistorter, position.map_from_camera
        )
        self.images.append(ReportImage(f"{name} (tinted) over the map; north is up", overlay))


def build_locate_report(
    flight: LocalisedFlight,
    summary: dict[str, Any],
    geo_map: GeoMap,
    subtitle: str,
    warnings: Sequence[str] = (),
    settings: str = "",
    overlays: Sequence[ReportImage] = (),
) -> Report:
    rows = flight.rows
    uncertainty_series = {
        "95% bound": np.array([r.uncertainty_m for r in rows]),
        "error": flight.errors_m,
    }
    charts: list[LineChart | PathChart] = [
        _build_map_chart(flight, geo_map),
        LineChart("Horizontal uncertainty", "m", uncertainty_series),
        LineChart("Height above the ground", "m", {"height": [row.height_m for row in rows]}),
    ]
    tables = {"Why there was no fix": [("Reason", "Frames"), *count_rejection_reasons(flight)]}
    return Report(
        "Map fixes",
        subtitle,
        warnings,
        format_summary_fields(summary),
        charts,
        tables,
        overlays,
        settings,
    )


def format_summary_fields(summary: dict[str, Any]) -> list[tuple[str, str]]:
    rate = f" ({summary['fix_rate']:.0%})" if summary["attempts"] else ""
    outage = f"{summary['longest_outage_frames']} frames"
    if summary.get("has_times", True):
        outage = f"{summary['longest_outage_s']:.1f} s"
    summary_fields = [
        ("Fixes", f"{summary['fixes']} of {summary['attempts']}{rate}"),
        ("Frames with a position", f"{summary['positions']} of {summary['frames']}"),
        ("Longest outage", outage),
    ]
    if not math.isnan(summary["median_attempt_ms"]):
        summary_fields.append(("Time of an attempt", f"{summary['median_attempt_ms']:.0f} ms"))
    if summary["fixes_with_truth"]:
        summary_fields += [
            ("Median error", f"{summary['median_error_m']:.2f} m"),
            ("95th percentile", f"{summary['p95_error_m']:.2f} m"),
            ("Inside the 95% region", f"{summary['inside_95']:.0%}"),
        ]
    if not math.isnan(summary["wrong_fixes"]):
        name = f"Wrong fixes (over {summary['wrong_above_m']:.3g} m)"
        summary_fields.append((name, str(summary["wrong_fixes"])))
    return summary_fields


def count_rejection_reasons(flight: LocalisedFlight) -> list[tuple[str, int]]:
    """Return the first reason of each category (equal but for numbers) and its
    count, descending.
    """
    reasons = [r.reason for r in flight.rows if r.reason and (r.attempted or r.status == "no_fix")]
    categories = [re.sub(r"-?\d[\d.]*", "", reason) for reason in reasons]
    first_reasons = dict(zip(categories[::-1], reasons[::-1], strict=True))
    return [
        (first_reasons[category], count) for category, count in Counter(categories).most_common(20)
    ]


def _build_map_chart(flight: LocalisedFlight, geo_map: GeoMap) -> PathChart:
    """Chart the track over the observed part of the map, or over all of it without a position."""
    low, high = geo_map.bounds_m
    if np.isfinite(flight.xy_m).any():
        margin_m = 1.2 * np.nan_to_num([row.height_m for row in flight.rows]).max()
        low = np.maximum(np.nanmin(flight.xy_m, 0) - margin_m, low)
        high = np.maximum(np.minimum(np.nanmax(flight.xy_m, 0) + margin_m, high), low + 1)
    side_px = min(_MAP_IMAGE_SIDE_LENGTH_PX, math.ceil((high - low).max() / geo_map.pixel_m))
    map_crop = render_map_overview(geo_map, np.array([low, high]), side_px)[0]
    # Pale, so that the lines stand out.
    background = np.where(map_crop < 0, 255, 100 + 155 * map_crop).astype(np.uint8)
    extent = low[0], low[1], high[0], high[1]
    series = {"truth": flight.true_xy_m, "track": flight.xy_m, "fixes": flight.xy_m[flight.is_fix]}
    return PathChart("Track over the map", "m", series, "east", ["fixes"], background, extent)
