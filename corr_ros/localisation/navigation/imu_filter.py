"""Inertial navigation that map fixes correct.

High above the ground, a monocular camera and an IMU barely observe the scale, whereas fixes
determine the velocity and the biases directly. The state is that of `corr_ros.inertial`, with the
scale constant.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from corr_ros.core.measurements import ImuCalibration, ImuData
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.inertial.filter import InertialFilter, NoiseModel, Prediction
from corr_ros.inertial.preintegration import GRAVITY_M_S2
from corr_ros.inertial.samples import MAX_TIME_OFFSET_S, ImuSampleBuffer
from corr_ros.inertial.state import BIASES, STATE_SIZE, VELOCITY, NavigationState
from corr_ros.localisation.navigation.config import NavigationConfig
from corr_ros.localisation.navigation.error_state import ErrorState, PoseMeasurement

# Velocity, gravity, the two biases and the mounting; then the time offset and the scale.
_INITIAL_STDS = [*np.repeat([50.0, 0.02, 0.01, 0.1, math.radians(1)], 3).tolist(), 0.02, 0.0]
_BUFFER_S = 30.0  # must span the longest map search
_NOISE_INTERVAL_S = 1.0
_ZERO_COVARIANCE = np.zeros((STATE_SIZE, STATE_SIZE))


@dataclass(frozen=True, slots=True, eq=False)
class ImuFilter:
    state: NavigationState
    error: ErrorState

    @property
    def map_from_camera(self) -> Floats:
        return self.state.map_from_camera

    @property
    def velocity_m_s(self) -> Floats:
        return self.state.velocity

    @property
    def velocity_std_m_s(self) -> float:
        return math.sqrt(self.error.covariance.diagonal()[VELOCITY].max())

    def fuse_fix(self, fix: PoseMeasurement) -> "ImuFilter | None":
        result = self.error.fuse_fix(self.map_from_camera, fix)
        return (
            None if result is None else ImuFilter(self.state.apply_correction(result[0]), result[1])
        )


class ImuSource:
    """The IMU must be rigidly attached to the camera, so `base_from_camera` is unused."""

    name, min_fix_count = "IMU", 6

    def __init__(self, config: NavigationConfig) -> None:
        self._bias_walks = np.repeat(
            [config.gyroscope_random_walk, config.accelerometer_random_walk], 3
        )
        self._buffer = ImuSampleBuffer(ImuCalibration(np.eye(4)), 0, _BUFFER_S)
        self._noise_time_s = -math.inf
        self.error_message = ""  # of the latest samples

    def add_samples(self, imu: ImuData, stamp_ns: int, image_from_optical: Floats) -> None:
        """Add the samples of the frame at `stamp_ns`. A fault discards the earlier ones."""
        if self._noise_time_s == -math.inf:
            self._buffer = ImuSampleBuffer(imu.calibration, stamp_ns, _BUFFER_S)
        imu_from_image = imu.calibration.imu_from_camera @ make_pose(image_from_optical.T)
        self._buffer.calibration = replace(imu.calibration, imu_from_camera=imu_from_image)
        self.error_message = self._buffer.add_samples([imu], stamp_ns)
        time_s = self._buffer.convert_to_seconds(stamp_ns)
        if time_s >= self._noise_time_s + _NOISE_INTERVAL_S:
            self._noise_time_s = time_s
            self._buffer.update_noise_densities(time_s)

    def start_filter(
        self, stamp_ns: int, base_from_camera: Floats, map_from_camera: Floats
    ) -> ImuFilter | None:
        imu_from_camera = self._buffer.calibration.imu_from_camera
        map_from_imu = map_from_camera @ invert_pose(imu_from_camera)
        state = NavigationState(
            time_s=self._buffer.convert_to_seconds(stamp_ns),
            position=map_from_imu[:3, 3],
            rotation=map_from_imu[:3, :3],
            velocity=np.zeros(3),
            gravity_m_s2=np.array([0, 0, -GRAVITY_M_S2]),
            biases=np.zeros(6),
            imu_from_camera=imu_from_camera,
            time_offset_s=0.0,
            units_per_m=1.0,
        )
        if (prediction := self._predict_state(state, stamp_ns)) is None:
            return None
        return ImuFilter(
            state, ErrorState.from_unknown_pose(_INITIAL_STDS, prediction.pose_jacobian)
        )

    def propagate_filter(
        self, state: ImuFilter, stamp_ns: int, base_from_camera: Floats
    ) -> ImuFilter | None:
        if (prediction := self._predict_state(state.state, stamp_ns)) is None:
            return None
        before, after, noise = state.state, prediction.state, prediction.covariance
        noise[BIASES, BIASES] = np.diag(self._bias_walks**2 * (after.time_s - before.time_s))
        distance_m = math.dist(before.position, after.position)
        error = state.error.propagate_covariance(
            prediction.transition, noise, prediction.pose_jacobian, distance_m
        )
        return ImuFilter(after, error)

    def _predict_state(self, state: NavigationState, stamp_ns: int) -> Prediction | None:
        """Return the prediction, whose covariance is the process noise; None without samples."""
        time_s, samples = self._buffer.convert_to_seconds(stamp_ns), self._buffer.samples
        if not len(samples) or (
            max(samples[0, 0] - state.time_s, time_s - samples[-1, 0]) > MAX_TIME_OFFSET_S
        ):
            return None
        noise = NoiseModel(*self._buffer.noise_densities, inverse_depth=0.0, scale_drift=0.0)
        return InertialFilter(state, _ZERO_COVARIANCE, 0).predict_state(samples, time_s, noise)
