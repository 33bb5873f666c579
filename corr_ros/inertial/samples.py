"""IMU samples as one array, their buffer, and the faults that they show without images."""

import numpy as np

from corr_ros.core.measurements import ImuCalibration, ImuData
from corr_ros.geometry.arrays import Floats
from corr_ros.inertial.preintegration import (
    ACCELEROMETER_COLUMNS,
    GRAVITY_M_S2,
    GYROSCOPE_COLUMNS,
)

MAX_TIME_OFFSET_S = 0.12
_MAX_SAMPLE_INTERVAL_S = 0.06
_MAX_CLOCK_DIFFERENCE_S = 0.5
# The smallest full-scale ranges of common IMUs, less a margin: 125 degrees/s and 2 g.
_MIN_FULL_SCALE = np.repeat([2.1, 19.0], 3)
_MIN_SATURATED_SAMPLE_COUNT = 3
# Of the noise between successive samples. Most of it is vibration, which integrates to nothing.
_INTEGRATED_NOISE_FRACTION = 0.25
_MIN_NOISE_DENSITIES = 3e-4, 5e-3  # of the gyroscope and the accelerometer
_RECENT_DURATION_S = 2.0
_MAX_SAMPLE_COUNT = 50_000


class ImuSampleBuffer:
    """The samples of the last `duration_s`, since the last fault.

    Times are seconds since `origin_ns`; those of samples include the calibrated offset.
    """

    def __init__(self, calibration: ImuCalibration, origin_ns: int, duration_s: float) -> None:
        self.calibration, self._origin_ns, self._duration_s = calibration, origin_ns, duration_s
        self.samples: Floats = np.zeros((0, 7))
        self.noise_densities = _MIN_NOISE_DENSITIES

    def convert_to_seconds(self, stamp_ns: int) -> float:
        return (stamp_ns - self._origin_ns) / 1e9

    def add_samples(self, batches: list[ImuData], stamp_ns: int) -> str:
        """Append the new samples of `batches`. Return their fault at `stamp_ns`, or ""."""
        time_s, old = self.convert_to_seconds(stamp_ns), self.samples
        new = stack_samples(batches, self._origin_ns + self.calibration.time_offset_ns)
        if len(old) and len(new) and new[-1, 0] < old[-1, 0] - 1:  # the IMU's clock restarted
            old = old[:0]
        new = new[new[:, 0] > old[-1, 0]] if len(old) else new
        start = min(int(np.searchsorted(old[:, 0], time_s - self._duration_s)), len(old) - 1)
        self.samples = np.concatenate([old[start:], new])[-_MAX_SAMPLE_COUNT:]
        if error_message := check_samples(self.samples[-len(new) - 2 :], time_s):
            self.samples = self.samples[-1:]
        return error_message

    def select_recent_samples(self, time_s: float) -> Floats:
        return self.samples[self.samples[:, 0] > time_s - _RECENT_DURATION_S]

    def update_noise_densities(self, time_s: float) -> None:
        """Measure `noise_densities` before `time_s`. The calibrated ones are lower bounds."""
        measured = measure_noise_densities(self.select_recent_samples(time_s))
        calibration = self.calibration
        calibrated = calibration.gyroscope_noise_density, calibration.accelerometer_noise_density
        gyroscope, accelerometer = map(max, measured, calibrated, _MIN_NOISE_DENSITIES)
        self.noise_densities = gyroscope, accelerometer


def stack_samples(batches: list[ImuData], origin_ns: int) -> Floats:
    """Return (N, 7) finite, chronological rows: seconds since `origin_ns`, rates and forces."""
    blocks = [np.zeros((0, 7))]
    for imu in batches:
        times_s = (np.asarray(imu.stamps_ns, np.int64) - origin_ns) / 1e9
        blocks.append(np.column_stack([times_s, imu.angular_velocity_rad_s, imu.acceleration_m_s2]))
    samples = np.concatenate(blocks)
    if np.isfinite(samples).all() and (samples[1:, 0] > samples[:-1, 0]).all():
        return samples
    samples = samples[np.isfinite(samples).all(axis=1)]
    return np.asarray(samples[np.unique(samples[:, 0], return_index=True)[1]])


def check_samples(samples: Floats, time_s: float) -> str:
    """Return the fault of `samples` (N, 7), the latest before a frame at `time_s`, or ""."""
    if len(samples) == 0:
        return "no IMU samples have been received"
    lag_s = time_s - samples[-1, 0]
    if lag_s > _MAX_CLOCK_DIFFERENCE_S or samples[0, 0] - time_s > _MAX_CLOCK_DIFFERENCE_S:
        difference_s = lag_s if lag_s > 0 else samples[0, 0] - time_s
        return (
            f"the IMU's stamps are {difference_s:.3g} s {'behind' if lag_s > 0 else 'ahead of'} "
            "the camera's: the IMU has stopped, or uses another clock"
        )
    if (gap_s := np.diff(samples[:, 0]).max(initial=0)) > _MAX_SAMPLE_INTERVAL_S:
        return f"the IMU's samples have a gap of {1e3 * gap_s:.0f} ms"
    magnitudes = np.abs(samples[:, 1:])
    if (magnitudes < _MIN_FULL_SCALE).all():
        return ""
    peak_counts = (magnitudes >= np.maximum(magnitudes.max(axis=0), _MIN_FULL_SCALE)).sum(axis=0)
    if peak_counts.max() >= _MIN_SATURATED_SAMPLE_COUNT:
        axis = int(peak_counts.argmax())
        name, unit = ("gyroscope", "rad/s") if axis < 3 else ("accelerometer", "m/s²")
        return (
            f"the {name}'s {'xyz'[axis % 3]} axis is saturated at "
            f"{magnitudes[:, axis].max():.3g} {unit}; select a larger range"
        )
    return ""


def check_gravity_magnitude(samples: Floats) -> str:
    """Return a fault unless the specific force of `samples` (N, 7) is typically that of gravity."""
    magnitude = float(np.median(np.linalg.norm(samples[:, ACCELEROMETER_COLUMNS], axis=1)))
    if 0.5 < magnitude / GRAVITY_M_S2 < 2:
        return ""
    cause = "it reports g, not m/s²" if 0.8 < magnitude < 1.25 else "it must include gravity"
    return f"the accelerometer's magnitude is {magnitude:.3g}, not {GRAVITY_M_S2} m/s²: {cause}"


def measure_noise_densities(samples: Floats) -> tuple[float, float]:
    """Return the noise densities of gyroscope and accelerometer that `samples` (N, 7) show."""
    if len(samples) < 3:
        return 0.0, 0.0
    variances = np.square(np.diff(samples, 2, axis=0)).mean(axis=0) / 6
    variances *= _INTEGRATED_NOISE_FRACTION**2 * np.ptp(samples[:, 0]) / (len(samples) - 1)
    gyroscope, accelerometer = (
        float(np.sqrt(variances[columns].mean()))
        for columns in (GYROSCOPE_COLUMNS, ACCELEROMETER_COLUMNS)
    )
    return gyroscope, accelerometer
