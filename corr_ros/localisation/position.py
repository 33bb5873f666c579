"""Conversion of a pose track to a geodetic position."""

import math
from dataclasses import replace

import numpy as np

from corr_ros.core.estimates import Position
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import make_pose
from corr_ros.localisation.config import LocaliserConfig
from corr_ros.localisation.geo_map import GeoMap
from corr_ros.localisation.ground_model import GroundModel
from corr_ros.localisation.hypotheses import PoseTrack
from corr_ros.localisation.pinhole import compute_heading_rad, compute_pose_error
from corr_ros.localisation.pose_filter import PoseWithCovariance, correct_for_ground_slope
from corr_ros.localisation.verification import LocalisationQuery

_SLOPE_LENGTH = 0.4  # over which an unmodelled slope rises; of the view's longer side


def level_track_pose(
    track: PoseTrack, query: LocalisationQuery, config: LocaliserConfig
) -> PoseWithCovariance:
    """Return the pose of `track` relative to the true vertical, with the error from the slope."""
    pose_estimate = track.pose_estimate
    view_width_m = pose_estimate.height_m * query.pinhole.width_per_height
    slope_rad = math.atan2(config.relief_m, view_width_m)
    attitude_std_rad = math.radians(config.attitude_error_deg)
    # Changed land also passes for relief, so the measured slope widens the covariance but does not
    # increase the weight of the attitude.
    nominal, conservative = (
        correct_for_ground_slope(pose_estimate, query.auxiliary, std_rad, attitude_std_rad)
        for std_rad in (slope_rad, max(slope_rad, track.slope_std_rad))
    )
    offset = compute_pose_error(conservative.pose, nominal.pose)
    covariance = conservative.covariance + np.outer(offset, offset)
    # Ground with such slopes also lies above or below the ground model.
    covariance[2, 2] += (track.slope_std_rad * _SLOPE_LENGTH * view_width_m) ** 2
    return replace(nominal, covariance=covariance)


def compute_position(
    pose_estimate: PoseWithCovariance, camera: Camera, geo_map: GeoMap, config: LocaliserConfig
) -> Position:
    """Return the geodetic position of `pose_estimate`, including the geo-reference error.

    `pose_estimate` is that of the image, and the result that of the optical frame of `camera`.
    """
    covariance = pose_estimate.covariance.copy()
    # A fix includes about one pixel of that error, but a filter may have averaged it away.
    included_variance_m2 = min(geo_map.pixel_m**2, np.linalg.eigvalsh(covariance[:2, :2])[0])
    covariance[:2, :2] += max(config.map_error_m**2 - included_variance_m2, 0.0) * np.eye(2)
    if not geo_map.ground.is_level:
        covariance[2, 2] += config.dem_error_m**2
    pose_estimate = PoseWithCovariance(pose_estimate.pose, covariance).with_ground(geo_map.ground)
    latitude, longitude = geo_map.to_degrees(pose_estimate.pose[None, :2, 3])[0].tolist()
    # Meridian convergence: away from the origin, north deviates from the frame's y axis.
    longitude_offset_rad = math.radians((longitude - geo_map.frame.longitude_deg + 180) % 360 - 180)
    heading = compute_heading_rad(pose_estimate.pose) + longitude_offset_rad * math.sin(
        math.radians(latitude)
    )
    altitude_m, sea_level_altitude_m = (
        origin_altitude_m + float(pose_estimate.pose[2, 3])
        for origin_altitude_m in compute_origin_altitudes_m(geo_map.ground, config)
    )
    return Position(
        latitude,
        longitude,
        altitude_m,
        pose_estimate.height_m,
        math.degrees(heading) % 360,
        pose_estimate.radius_m,
        pose_estimate.pose @ make_pose(camera.image_from_optical),
        pose_estimate.covariance,
        sea_level_altitude_m=sea_level_altitude_m,
    )


def compute_origin_altitudes_m(ground: GroundModel, config: LocaliserConfig) -> tuple[float, float]:
    """Return the altitudes of z = 0 above the ellipsoid and above sea level; NaN if unknown."""
    datum = ground.datum if config.height_datum == "unknown" else config.height_datum
    elevation_m = ground.origin_elevation_m + config.ground_altitude_m
    geoid_height_m = config.geoid_height_m or ground.geoid_height_m
    return {
        "unknown": (math.nan, math.nan),
        "ellipsoid": (elevation_m, elevation_m - geoid_height_m),
        "sea_level": (elevation_m + geoid_height_m, elevation_m),
    }[datum]
