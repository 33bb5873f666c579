"""GNSS, an operator's initial pose and a compass. They guide the search, and never the position."""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from corr_ros.core.estimates import Position
from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.uncertainty import compute_radius_95_m
from corr_ros.localisation.config import LocaliserConfig
from corr_ros.localisation.exhaustive_search import SearchRegion
from corr_ros.localisation.geo_map import GeoMap

_HEADING_TOLERANCE_RAD = 0.35  # covers the declination and deviation of a compass
_UNKNOWN_GNSS_STD_M = 10.0
_GNSS_STAMP_STD_S = 0.1
_MAX_GNSS_AGE_NS = 1_000_000_000  # for a comparison with a map fix
_MAX_GNSS_COUNT = 200
_CHI_SQUARE_GATE = 13.8  # two degrees of freedom, at 99.9%
_REQUIRED_AGREEMENT_COUNT = 5  # map fixes in succession, after a disagreement
_ANY_HEIGHT_M = 0.0, math.inf


class _GnssFix(NamedTuple):
    stamp_ns: int
    xy_m: Floats  # (2,)
    covariance: Floats  # (2, 2)


class SearchPriors:
    def __init__(self, geo_map: GeoMap, config: LocaliserConfig) -> None:
        self._geo_map, self._config = geo_map, config
        self._gnss_fixes: deque[_GnssFix] = deque(maxlen=_MAX_GNSS_COUNT)
        self._initial_region: SearchRegion | None = None
        self._initial_stamp_ns: int | None = None  # of the first search that used that region
        self._agreement_count = 0
        self.gnss_warning = ""  # not empty while the GNSS is distrusted

    def add_gnss_fix(
        self, stamp_ns: int, latitude_deg: float, longitude_deg: float, covariance: Array | None
    ) -> None:
        """Add a GNSS position with its (2, 2) east-north `covariance`, which may be unknown.

        Raise InputError if the coordinates are invalid.
        """
        if not (abs(latitude_deg) <= 90 and abs(longitude_deg) <= 360):
            raise InputError(f"not a latitude and longitude: {latitude_deg}, {longitude_deg}")
        if covariance is None or not (
            np.isfinite(covariance).all() and np.linalg.eigvalsh(covariance)[0] > 0
        ):
            covariance = _UNKNOWN_GNSS_STD_M**2 * np.eye(2)
        xy_m = self._geo_map.to_ground([(latitude_deg, longitude_deg)])[0]
        self._gnss_fixes.append(_GnssFix(stamp_ns, xy_m, np.array(covariance, float)))

    def set_initial_pose(
        self, xy_m: Array, radius_m: float = 0.0, heading_rad: float | None = None
    ) -> None:
        """Search near `xy_m` (2,) in the map frame until the next fix.

        The radius is at least `localiser.start_radius_m`. `heading_rad` is that of the top of the
        image, clockwise from north. Raise InputError if `xy_m` is outside the map.
        """
        if not (np.isfinite(xy_m).all() and self._geo_map.contains_point(xy_m)):
            raise InputError(f"the initial position {xy_m[0]:.0f}, {xy_m[1]:.0f} m is off the map")
        radius_m = max(self._config.start_radius_m, radius_m)
        region = SearchRegion(np.array(xy_m, float), radius_m, _ANY_HEIGHT_M)
        self._initial_region, self._initial_stamp_ns = restrict_heading(region, heading_rad), None

    def narrow_region(
        self, region: SearchRegion, stamp_ns: int, heading_rad: float | None
    ) -> SearchRegion:
        """Return the region that the priors indicate, given the `region` that can be reached."""
        speed_m_s = self._config.max_speed_m_s
        if self._initial_region is not None:
            self._initial_stamp_ns = self._initial_stamp_ns or stamp_ns
            elapsed_s = (stamp_ns - self._initial_stamp_ns) / 1e9
            region = self._initial_region.expand_by_motion(elapsed_s, speed_m_s)
        if self._gnss_fixes and not self.gnss_warning:
            gnss = self._gnss_fixes[-1]
            age_s = abs(stamp_ns - gnss.stamp_ns) / 1e9 + 2 * _GNSS_STAMP_STD_S
            radius_m = 2 * compute_radius_95_m(gnss.covariance) + speed_m_s * age_s
            is_reachable = math.dist(gnss.xy_m, region.centre_m) < region.radius_m + radius_m
            if is_reachable and radius_m < region.radius_m:
                region = replace(region, centre_m=gnss.xy_m, radius_m=radius_m)
        return restrict_heading(region, heading_rad)

    def verify_priors(self, stamp_ns: int, position: Position) -> None:
        """Compare the GNSS with the map fix `position`, which supersedes any initial pose."""
        self._initial_region = None
        nearest = sorted(self._gnss_fixes, key=lambda gnss: abs(gnss.stamp_ns - stamp_ns))[:2]
        if not nearest or (age_ns := abs(nearest[0].stamp_ns - stamp_ns)) > _MAX_GNSS_AGE_NS:
            return
        gnss, speed_m_s = nearest[0], self._config.max_speed_m_s
        if interval_ns := abs(nearest[-1].stamp_ns - gnss.stamp_ns):
            speed_m_s = min(speed_m_s, math.dist(nearest[-1].xy_m, gnss.xy_m) * 1e9 / interval_ns)
        travel_variance_m2 = speed_m_s**2 * ((age_ns / 1e9) ** 2 + _GNSS_STAMP_STD_S**2)
        covariance = gnss.covariance + position.covariance[:2, :2] + travel_variance_m2 * np.eye(2)
        error_m = gnss.xy_m - position.map_from_camera[:2, 3]
        self._agreement_count += 1
        if error_m @ np.linalg.solve(covariance, error_m) > _CHI_SQUARE_GATE:
            self._agreement_count = 0
            self.gnss_warning = (
                f"the GNSS is {np.linalg.norm(error_m):.0f} m from the map fix, where "
                f"{compute_radius_95_m(covariance):.0f} m is expected at most; it is ignored"
            )
        elif self._agreement_count >= _REQUIRED_AGREEMENT_COUNT:
            self.gnss_warning = ""


def restrict_heading(region: SearchRegion, heading_rad: float | None) -> SearchRegion:
    if heading_rad is None or np.ptp(region.headings_rad) < 2 * _HEADING_TOLERANCE_RAD:
        return region
    headings = heading_rad - _HEADING_TOLERANCE_RAD, heading_rad + _HEADING_TOLERANCE_RAD
    return replace(region, headings_rad=headings)
