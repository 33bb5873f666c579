"""A simulated IMU with noise, drifting biases, vibration, calibration errors and faults.

The world's z axis points up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from corr_ros.core.measurements import ImuCalibration, ImuData
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.mounting import BODY_FROM_OPTICAL
from corr_ros.geometry.pose_arrays import compute_relative_poses, extract_quaternions
from corr_ros.geometry.poses import convert_vector_to_rotation, invert_pose, make_pose
from corr_ros.inertial.preintegration import GRAVITY_M_S2

PoseFunction = Callable[[float], Floats]  # world_from_camera at a time in seconds

START_STAMP_NS = 1_000_000_000  # of time zero; in ROS, a zero stamp means no stamp
_VIBRATION_RANGE_HZ = (40.0, 90.0)
_VIBRATION_RAD_S_PER_M_S2 = 0.02


@dataclass(frozen=True, eq=False)
class SimulatedImu:
    """A consumer MEMS IMU by default. Each pair is for the gyroscope, then the accelerometer."""

    imu_from_camera: Floats = field(
        default_factory=lambda: make_pose(np.eye(3), [0.04, 0.06, -0.02]) @ BODY_FROM_OPTICAL
    )
    rate_hz: float = 200.0
    noise_densities: tuple[float, float] = (2e-4, 2e-3)  # per sqrt(Hz)
    initial_bias_stds: tuple[float, float] = (0.01, 0.05)
    bias_random_walks: tuple[float, float] = (2e-5, 1e-3)  # per sqrt(s)
    vibration_m_s2: float = 0.0  # amplitude on each axis
    time_offset_s: float = 0.0  # IMU stamp minus camera stamp; the calibration reports zero
    rotation_error_rad: tuple[float, float, float] = (0.0, 0.0, 0.0)  # of the reported mounting
    fault: Callable[[ImuData], ImuData] | None = None  # such as a value of `IMU_FAULTS`
    seed: int = 0

    def sample_interval(self, pose_function: PoseFunction, start_s: float, end_s: float) -> ImuData:
        """Return the samples after those that cover `start_s`, up to the one that covers `end_s`.

        Both times are on the IMU's clock. `pose_function` must be twice differentiable.
        """
        first, last = (math.ceil(time_s * self.rate_hz - 1e-6) for time_s in (start_s, end_s))
        times_s = np.arange(first, last + 2) / self.rate_hz  # one more at each end
        camera_from_imu = invert_pose(self.imu_from_camera)
        poses = np.array([pose_function(t - self.time_offset_s) @ camera_from_imu for t in times_s])
        rotation_vectors = 2 * extract_quaternions(compute_relative_poses(poses[:-1], poses[1:]))
        rates = (rotation_vectors[1:, :3] + rotation_vectors[:-1, :3]) * self.rate_hz / 2
        forces = np.diff(poses[:, :3, 3], 2, axis=0) * self.rate_hz**2 + [0, 0, GRAVITY_M_S2]
        forces = np.einsum("nji,nj->ni", poses[1:-1, :3, :3], forces)
        times_s = times_s[1:-1]
        errors = self.compute_biases(times_s) + self._compute_vibration(times_s)
        noise_stds = np.repeat(self.noise_densities, 3) * math.sqrt(self.rate_hz)
        rng = np.random.default_rng([self.seed, 2, first % 2**32])
        errors += noise_stds * rng.standard_normal(errors.shape)
        mounting_error = make_pose(convert_vector_to_rotation(self.rotation_error_rad))
        data = ImuData(
            START_STAMP_NS + np.round(times_s * 1e9).astype(np.int64),
            rates + errors[:, :3],
            forces + errors[:, 3:],
            ImuCalibration(self.imu_from_camera @ mounting_error),
        )
        return data if self.fault is None else self.fault(data)

    def compute_biases(self, times_s: Floats) -> Floats:
        """Return the (N, 6) true gyroscope and accelerometer biases at `times_s` (N,)."""
        knot_count = int(times_s.max(initial=0)) + 2  # one per second
        steps = np.random.default_rng([self.seed, 0]).standard_normal((knot_count, 6))
        steps[0] *= np.repeat(self.initial_bias_stds, 3)
        steps[1:] *= np.repeat(self.bias_random_walks, 3)
        return np.column_stack(
            [np.interp(times_s, np.arange(knot_count), knots) for knots in steps.cumsum(axis=0).T]
        )

    def _compute_vibration(self, times_s: Floats) -> Floats:
        """Return (N, 6) sinusoids, whose displacement of micrometres no image would show."""
        rng = np.random.default_rng([self.seed, 1])
        cycles = np.outer(times_s, rng.uniform(*_VIBRATION_RANGE_HZ, 6)) + rng.random(6)
        amplitudes = self.vibration_m_s2 * np.repeat([_VIBRATION_RAD_S_PER_M_S2, 1.0], 3)
        return np.asarray(amplitudes * np.sin(2 * np.pi * cycles))


def _map_vectors(
    data: ImuData,
    gyroscope: Callable[[Array], Array] = np.asarray,
    accelerometer: Callable[[Array], Array] = np.asarray,
) -> ImuData:
    return replace(
        data,
        angular_velocity_rad_s=gyroscope(data.angular_velocity_rad_s),
        acceleration_m_s2=accelerometer(data.acceleration_m_s2),
    )


def _drop_samples(data: ImuData) -> ImuData:
    """Drop the last 0.4 s of every second."""
    is_retained = data.stamps_ns % 1_000_000_000 < 600_000_000
    return ImuData(
        data.stamps_ns[is_retained],
        data.angular_velocity_rad_s[is_retained],
        data.acceleration_m_s2[is_retained],
        data.calibration,
    )


def _invert_transform(data: ImuData) -> ImuData:
    camera_from_imu = invert_pose(data.calibration.imu_from_camera)
    return replace(data, calibration=replace(data.calibration, imu_from_camera=camera_from_imu))


IMU_FAULTS: dict[str, Callable[[ImuData], ImuData]] = {
    "swapped axes": lambda data: _map_vectors(data, np.fliplr, np.fliplr),
    "negated accelerometer": lambda data: _map_vectors(data, accelerometer=np.negative),
    "acceleration in g": lambda data: _map_vectors(data, accelerometer=lambda a: a / GRAVITY_M_S2),
    "degrees per second": lambda data: _map_vectors(data, np.degrees),
    "saturated gyroscope": lambda data: _map_vectors(data, lambda rate: rate.clip(-0.3, 0.3)),
    "frozen values": lambda data: _map_vectors(
        data, np.zeros_like, lambda a: np.full_like(a, GRAVITY_M_S2 / math.sqrt(3))
    ),
    "gaps": _drop_samples,
    "another clock": lambda data: replace(data, stamps_ns=data.stamps_ns + 3600 * 10**9),
    "inverted transform": _invert_transform,
}
