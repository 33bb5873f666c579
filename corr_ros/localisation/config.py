"""Settings of the map localiser."""

import math
from typing import Literal

from pydantic import field_validator, model_validator

from corr_ros.core.config import Config, declare_setting
from corr_ros.errors import SettingError
from corr_ros.localisation.ground_model import VerticalDatum


class LocaliserConfig(Config):
    map: str = declare_setting("", "The georeferenced raster in which the camera is localised.")
    dem: str = declare_setting(
        "", "An elevation raster of the map's area, in any CRS. Empty: the ground is level."
    )
    cache: str = declare_setting(
        "", "Directory for the map's index. Empty: beside the results, or ~/.cache/corr_ros."
    )
    origin: str = declare_setting(
        "", "`latitude,longitude` of the east-north-up frame. Empty: the map's centre."
    )
    start: str = declare_setting(
        "",
        "Where the flight starts: `latitude,longitude`, then optionally the height above the "
        "ground in metres and the heading in degrees. Empty: anywhere on the map.",
    )
    start_radius_m: float = declare_setting(
        50.0, "Maximum error of the start position.", 0.0, 100_000.0
    )
    min_height_m: float = declare_setting(
        2.0, "Minimum height above the ground to search.", 0.1, 1e5
    )
    max_height_m: float = declare_setting(
        1e4, "Maximum height above the ground to search.", 0.1, 1e5
    )
    max_speed_m_s: float = declare_setting(
        30.0, "Widens the search while the track is lost.", 0.0, 1000.0
    )
    fix_interval_s: float = declare_setting(
        0.5, "Time between map fixes. 0: every image, as for a directory of photos.", 0.0, 3600.0
    )
    refiner: Literal["auto", "ihn", "structure"] = declare_setting(
        "auto", "Whether IHN helps to align a predicted view. auto: if torch is installed."
    )
    map_error_m: float = declare_setting(
        1.5, "Standard error of the map's geo-reference, and the least of a position.", 0.0, 1e4
    )
    dem_error_m: float = declare_setting(
        2.0, "Standard error of the DEM's elevations; it is added to the altitude's.", 0.0, 1e3
    )
    relief_m: float = declare_setting(
        1.0,
        "Typical height variation across a view that the DEM, if any, omits: slopes or trees. It "
        "is indistinguishable from tilt.",
        0,
        1e3,
    )
    attitude_error_deg: float = declare_setting(
        1.0, "Standard error of a given roll and pitch.", 0.01, 30
    )
    height_datum: VerticalDatum = declare_setting(
        "unknown",
        "What ground_altitude_m or the DEM is measured from. unknown: the DEM's own vertical "
        "datum; without one, altitudes are NaN.",
    )
    ground_altitude_m: float = declare_setting(
        0.0, "Altitude of the mapped ground, without a DEM.", -1000.0, 10_000.0
    )
    geoid_height_m: float = declare_setting(
        0.0, "Sea level above the WGS 84 ellipsoid, at the map. 0: unknown.", -120.0, 120.0
    )
    attitude_topic: str = declare_setting(
        "", "A sensor_msgs/Imu topic whose orientation provides the tilt."
    )
    height_topic: str = declare_setting(
        "", "A topic of the height above the ground: sensor_msgs/Range, or std_msgs/Float64."
    )

    @field_validator("origin")
    @classmethod
    def _check_origin(cls, text: str) -> str:
        parse_coordinates(text, 2)
        return text

    @field_validator("start")
    @classmethod
    def _check_start(cls, text: str) -> str:
        if min(parse_coordinates(text, 4)[2:3], default=1) <= 0:
            raise SettingError(
                "the third number is the height above the ground, and must be positive"
            )
        return text

    @model_validator(mode="after")
    def _check_heights(self) -> "LocaliserConfig":
        if self.min_height_m > self.max_height_m:
            raise SettingError("localiser.min_height_m is above localiser.max_height_m")
        if self.ground_altitude_m and self.dem:
            raise SettingError("localiser.ground_altitude_m and localiser.dem exclude each other")
        if self.ground_altitude_m and self.height_datum == "unknown":
            raise SettingError("localiser.ground_altitude_m needs localiser.height_datum")
        if self.height_datum == "sea_level" and not (self.geoid_height_m or self.dem):
            raise SettingError("localiser.height_datum=sea_level needs localiser.geoid_height_m")
        return self


def parse_coordinates(text: str, max_count: int) -> list[float]:
    """Return the latitude, longitude and up to `max_count` numbers in all; none for
    empty `text`.
    """
    format_hint = "expected latitude and longitude in decimal degrees, such as 46.8427,-91.9942"
    try:
        numbers = [float(token) for token in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise SettingError(format_hint) from None
    if numbers and not (2 <= len(numbers) <= max_count and all(map(math.isfinite, numbers))):
        raise SettingError(format_hint)
    if numbers and (abs(numbers[0]) > 90 or abs(numbers[1]) > 360):
        raise SettingError(f"latitude comes first, and cannot exceed 90; {format_hint}")
    return numbers
