"""Per-frame results of the odometry.

A pose error is a 6-vector: a translation, then a small rotation as axis times angle.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from corr_ros.core.measurements import ImuCalibration
from corr_ros.core.types import View
from corr_ros.geometry.arrays import Float32s, Floats


@dataclass(frozen=True, slots=True, eq=False)
class Increment:
    """The motion since the previous pose.

    Its error is a right perturbation, in the new camera's axes.
    """

    previous_from_camera: Floats  # (4, 4)
    covariance: Floats  # (6, 6)
    duration_s: float


class ScaleEstimate(NamedTuple):
    metres_per_unit: float  # of a local map
    relative_std: float


@dataclass(frozen=True, slots=True, eq=False)
class InertialState:
    """The state from which IMU samples predict later poses. Vectors are in world axes."""

    stamp_ns: int  # on the camera's clock
    world_from_camera: Floats  # (4, 4)
    velocity_m_s: Floats  # (3,) of the IMU
    gravity_m_s2: Floats  # (3,)
    gyroscope_bias_rad_s: Floats  # (3,) in the IMU's axes
    accelerometer_bias_m_s2: Floats  # (3,) in the IMU's axes
    calibration: ImuCalibration  # as refined online


@dataclass(frozen=True, slots=True, eq=False)
class PoseEstimate:
    """The pose of the left or colour optical frame, relative to the first tracked frame."""

    view: View
    world_from_camera: Floats  # (4, 4)
    covariance: Floats  # (6, 6): position, then rotation about it, both in world axes
    is_metric: bool  # False: monocular, so all lengths have one unknown scale factor
    increment: Increment | None  # None for the first pose, and for the first after a reset
    resets: int  # times that tracking restarted from the last pose, omitting the motion between
    inliers: int  # number of landmarks that support the pose
    landmarks: Float32s  # (N, 3) visible landmarks, in the world frame
    is_keyframe: bool = False
    is_recovered: bool = False  # recovered by wide-baseline matching
    warning: str = ""  # for example, that a rotating monocular camera cannot observe translation
    gravity: Floats | None = None  # (3,) unit vector in the world frame; needs an IMU
    is_bridged: bool = False  # predicted from the IMU or wheels, because tracking failed
    scale: float = 1.0  # metres per unit of a monocular map, as applied to this pose's increment
    imu_fault: str = ""  # why the IMU is ignored
    inertial_state: InertialState | None = None  # with an IMU, once `is_metric`


LocationStatus = Literal["fix", "tracked", "no_fix"]


@dataclass(frozen=True, slots=True, eq=False)
class Position:
    """The position of the camera, which on a tilted drone is not above the image centre."""

    latitude_deg: float  # WGS 84
    longitude_deg: float
    altitude_m: float  # above the ellipsoid; NaN unless the ground's is given
    height_m: float  # above the ground
    heading_deg: float  # of the top of the image, clockwise from true north, in [0, 360)
    radius_m: float  # semi-major axis of the 95% horizontal error ellipse
    map_from_camera: Floats  # (4, 4): east, north and up from the ground at the origin
    covariance: Floats  # (6, 6): of the position and of the rotation, in those axes
    velocity_m_s: Floats | None = None  # (3,) in those axes; needs an IMU or odometry
    velocity_std_m_s: float = 0.0  # of each element of `velocity_m_s`
    sea_level_altitude_m: float = math.nan  # above the geoid, if the vertical datum is known


@dataclass(frozen=True, slots=True, eq=False)
class Location:
    """The result for one frame. It is falsy if it has no position."""

    view: View
    position: Position | None
    method: str = ""  # the proposal method of the map fix applied at this frame, if any
    reason: str = ""  # why the latest attempt yielded no fix
    was_attempted: bool = False  # a map search finished at this frame
    resets: int = 0  # number of position jumps caused by replacing a wrong track
    earlier_fix: "Location | None" = None  # live: a fix not propagated to this frame
    warning: str = ""  # that the GNSS, the IMU or the odometry contradicts the map

    @property
    def status(self) -> LocationStatus:
        return "no_fix" if self.position is None else "fix" if self.method else "tracked"

    def __bool__(self) -> bool:
        return self.position is not None
