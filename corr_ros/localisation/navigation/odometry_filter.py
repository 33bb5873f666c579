"""Dead reckoning by odometry: the state is the camera's pose and the odometry's log scale."""

import math
from dataclasses import dataclass, replace

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import compute_rotation_angle_rad, make_pose, make_skew_matrix
from corr_ros.localisation.navigation.config import NavigationConfig
from corr_ros.localisation.navigation.error_state import ErrorState, PoseMeasurement
from corr_ros.localisation.navigation.odometry_buffer import OdometryBuffer, OdometrySample
from corr_ros.localisation.pinhole import apply_pose_error

_SCALE, _POSE_JACOBIAN = 6, np.eye(6, 7)
_INITIAL_SCALE_STD = 0.15
# Random walks. Over `_DRIFT_DISTANCE_M`, the position error is the drift times that distance.
_DRIFT_DISTANCE_M = 100.0
_SCALE_STD_PER_DRIFT, _ROTATION_STD_PER_DRIFT = 0.5, 0.15
_POSITION_VARIANCE_M2_S, _ROTATION_VARIANCE_RAD2_S = 0.1**2, math.radians(0.02) ** 2
_ROTATION_VARIANCE_RAD2_RAD = math.radians(0.2) ** 2
_RECOVERY_RATE = 4.0  # seconds of inertial drift that one second of tracking cancels
_MIN_VELOCITY_STD_M_S = 0.3


@dataclass(frozen=True, slots=True, eq=False)
class OdometryFilter:
    """The state at the stamp of `odometry`."""

    odometry: OdometrySample
    odom_from_camera: Floats  # (4, 4)
    map_from_camera: Floats  # (4, 4)
    error: ErrorState
    scale: float = 1.0  # map metres per odometry unit
    odometry_velocity_std_m_s: float = _MIN_VELOCITY_STD_M_S

    @property
    def map_from_odom_rotation(self) -> Floats:
        return np.asarray(self.map_from_camera[:3, :3] @ self.odom_from_camera[:3, :3].T)

    @property
    def velocity_m_s(self) -> Floats:
        return np.asarray(self.scale * self.map_from_odom_rotation @ self.odometry.velocity[:3])

    @property
    def velocity_std_m_s(self) -> float:
        relative_std = math.sqrt(self.error.covariance.diagonal()[3 : _SCALE + 1].max())
        return math.hypot(self.odometry_velocity_std_m_s, *(relative_std * self.velocity_m_s))

    def fuse_fix(self, fix: PoseMeasurement) -> "OdometryFilter | None":
        if (result := self.error.fuse_fix(self.map_from_camera, fix)) is None:
            return None
        correction, error = result
        return replace(
            self,
            map_from_camera=apply_pose_error(self.map_from_camera, correction[:_SCALE]),
            scale=self.scale * math.exp(correction[_SCALE]),
            error=error,
        )


class OdometrySource:
    name, min_fix_count = "odometry", 3

    def __init__(self, config: NavigationConfig) -> None:
        self._config, self.buffer = config, OdometryBuffer()
        self._previous_stamp_ns: int | None = None
        self._untracked_s = self._inertial_variance_m2 = 0.0

    def record_frame(self, stamp_ns: int, is_tracked: bool) -> None:
        """Record whether the image at `stamp_ns` could be tracked.

        If not, the odometry is assumed to integrate an IMU, so that its error grows with the
        square of the time.
        """
        elapsed_s = (stamp_ns - (self._previous_stamp_ns or stamp_ns)) / 1e9
        self._previous_stamp_ns, previous_s = stamp_ns, self._untracked_s
        self._untracked_s = max(previous_s + elapsed_s * (-_RECOVERY_RATE if is_tracked else 1), 0)
        self._inertial_variance_m2 += (self._config.acceleration_error_m_s2 / 2) ** 2 * max(
            self._untracked_s**4 - previous_s**4, 0.0
        )

    def start_filter(
        self, stamp_ns: int, base_from_camera: Floats, map_from_camera: Floats
    ) -> OdometryFilter | None:
        if (odometry := self._interpolate_odometry(stamp_ns)) is None:
            return None
        error = ErrorState.from_unknown_pose([_INITIAL_SCALE_STD], _POSE_JACOBIAN)
        odom_from_camera = odometry.odom_from_base @ base_from_camera
        return OdometryFilter(odometry, odom_from_camera, map_from_camera, error)

    def propagate_filter(
        self, state: OdometryFilter, stamp_ns: int, base_from_camera: Floats
    ) -> OdometryFilter | None:
        odometry = self._interpolate_odometry(stamp_ns)
        if odometry is None or odometry.segment_index != state.odometry.segment_index:
            return None
        odom_from_camera = odometry.odom_from_base @ base_from_camera
        rotation = state.map_from_odom_rotation
        step_m = state.scale * rotation @ (odom_from_camera - state.odom_from_camera)[:3, 3]
        distance_m, transition = math.hypot(*step_m), np.eye(_SCALE + 1)
        transition[:3, 3:_SCALE], transition[:3, _SCALE] = -make_skew_matrix(step_m), step_m
        noise = self._compute_process_noise(state.odometry, odometry, distance_m)
        inertial_std_m_s = self._config.acceleration_error_m_s2 * self._untracked_s
        return OdometryFilter(
            odometry,
            odom_from_camera,
            make_pose(rotation @ odom_from_camera[:3, :3], state.map_from_camera[:3, 3] + step_m),
            state.error.propagate_covariance(transition, noise, _POSE_JACOBIAN, distance_m),
            state.scale,
            math.hypot(_MIN_VELOCITY_STD_M_S, inertial_std_m_s, odometry.velocity_std_m_s),
        )

    def _interpolate_odometry(self, stamp_ns: int) -> OdometrySample | None:
        if (sample := self.buffer.interpolate_sample(stamp_ns)) is None:
            return None
        return sample._replace(variance_m2=sample.variance_m2 + self._inertial_variance_m2)

    def _compute_process_noise(
        self, start: OdometrySample, end: OdometrySample, distance_m: float
    ) -> Floats:
        duration_s = abs(end.stamp_ns - start.stamp_ns) / 1e9
        rotation = end.odom_from_base[:3, :3] @ start.odom_from_base[:3, :3].T
        drift_variance = self._config.odometry_drift**2 * distance_m / _DRIFT_DISTANCE_M
        position_variance_m2 = (
            drift_variance * _DRIFT_DISTANCE_M**2
            + _POSITION_VARIANCE_M2_S * duration_s
            + max(end.variance_m2 - start.variance_m2, 0.0)
        )
        rotation_variance_rad2 = (
            drift_variance * _ROTATION_STD_PER_DRIFT**2
            + _ROTATION_VARIANCE_RAD2_S * duration_s
            + _ROTATION_VARIANCE_RAD2_RAD * compute_rotation_angle_rad(rotation)
        )
        scale_variance = drift_variance * _SCALE_STD_PER_DRIFT**2
        return np.diag([position_variance_m2] * 3 + [rotation_variance_rad2] * 3 + [scale_variance])
