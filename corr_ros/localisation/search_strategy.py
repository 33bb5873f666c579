"""Where one attempt searches the map, and in which order."""

import math
from dataclasses import replace

import numpy as np

from corr_ros.core.types import Failure
from corr_ros.errors import SettingError
from corr_ros.localisation.config import LocaliserConfig, parse_coordinates
from corr_ros.localisation.exhaustive_search import SearchRegion
from corr_ros.localisation.geo_map import GeoMap
from corr_ros.localisation.hypotheses import PoseHypotheses
from corr_ros.localisation.map_matcher import MapMatcher
from corr_ros.localisation.navigation.priors import restrict_heading
from corr_ros.localisation.verification import LocalisationQuery, MapFix

UNBOUNDED_REGION = SearchRegion(np.zeros(2), math.inf, (0.0, math.inf))
_GLOBAL_SEARCH_INTERVAL = 4  # failed attempts between searches of the entire map


def search_map(
    matcher: MapMatcher,
    query: LocalisationQuery,
    hypotheses: PoseHypotheses,
    region: SearchRegion,
    is_region_heuristic: bool,
    failure_count: int,
    is_photo_mode: bool,
) -> MapFix | Failure:
    """Run the searches in order of cost: near `hypotheses`, in `region`, and everywhere.

    `failure_count` is the number of failed attempts since the last fix.
    """
    results: list[MapFix | Failure] = []
    for track in filter(None, (hypotheses.alternative, hypotheses.primary)):
        results.append(matcher.match_near_prior(query, track.pose_estimate))
    is_uncertain = hypotheses.primary is None or hypotheses.primary.has_wide_baseline_motion
    should_search_globally = (
        failure_count % _GLOBAL_SEARCH_INTERVAL == _GLOBAL_SEARCH_INTERVAL - 1
        or (is_uncertain and is_photo_mode)
    )
    likely_region = region if is_uncertain and math.isfinite(region.radius_m) else None
    if likely_region and not (
        is_region_heuristic or any(results)
    ):  # a heuristic cannot resolve duplicates
        results.append(matcher.search_region(query, likely_region, is_wide=True))
    if (should_search_globally or not results) and not any(results):
        # A wide search would delay the next attempt near the track or the start.
        is_wide = is_photo_mode or math.isinf(region.radius_m)
        first_region = likely_region if is_region_heuristic else None
        results.append(matcher.search_region(query, UNBOUNDED_REGION, first_region, is_wide))
    # If both hypotheses yield a fix, the map is ambiguous, and the older one is retained.
    return next(filter(None, results[::-1]), results[0])


def compute_start_region(config: LocaliserConfig, geo_map: GeoMap) -> SearchRegion | None:
    """Return the region of `config.start`, if set.

    Raise `SettingError` if it is outside the map.
    """
    if not (numbers := parse_coordinates(config.start, 4)):
        return None
    xy_m = geo_map.to_ground([numbers[:2]])[0]
    is_near = np.allclose(geo_map.to_degrees(xy_m[None])[0, 0], numbers[0], atol=0.01)
    if not (is_near and geo_map.contains_point(xy_m)):
        latitude, longitude = geo_map.centre_deg
        width_m, height_m = np.ptp(geo_map.bounds_m, axis=0)
        raise SettingError(
            f"the start {numbers[0]:.6f},{numbers[1]:.6f} is outside the map, which spans "
            f"{width_m:.0f} x {height_m:.0f} m around {latitude:.6f},{longitude:.6f} "
            "(latitude first)",
            "localiser.start",
        )
    region = SearchRegion(xy_m, config.start_radius_m, UNBOUNDED_REGION.heights_m)
    if len(numbers) > 2:
        region = replace(region, heights_m=(numbers[2] / 1.3, numbers[2] * 1.3))
    if len(numbers) > 3:
        region = restrict_heading(region, math.radians(numbers[3]))
    return region
