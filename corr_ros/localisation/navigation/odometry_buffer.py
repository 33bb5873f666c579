"""Recent poses of any odometry, made continuous and interpolated at a frame's stamp."""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.localisation.pinhole import apply_pose_error, compute_pose_error

_MAX_GAP_S = 1.0  # a longer interval between two poses starts a new segment
_MAX_EXTRAPOLATION_S = 0.3
_MAX_SAMPLE_COUNT = 4000  # must span the longest map search
_VELOCITY_BASELINE_NS = 100_000_000
_ACCELERATION_STD_M_S2, _MAX_ACCELERATION_M_S2 = 3.0, 20.0
_MIN_JUMP_M, _MIN_JUMP_NOISE_RATIO = 1.0, 5.0
_NOISE_SMOOTHING = 0.1  # per pose
_MAX_ROTATION_NOISE_RAD, _MAX_ANGULAR_ACCELERATION_RAD_S2 = 0.2, 20.0
_MIN_MOVING_SPEED_M_S = 1.0


class OdometrySample(NamedTuple):
    stamp_ns: int
    odom_from_base: Floats  # (4, 4)
    velocity: Floats  # (6,) linear, then angular, in the axes of odom
    velocity_std_m_s: float  # of each linear element, from the noise of the poses
    variance_m2: float  # of the position, accumulated over the segment's gaps and jumps
    segment_index: int  # the motion between two segments is unknown

    def extrapolate_pose(self, stamp_ns: int) -> Floats:
        step = self.velocity * (stamp_ns - self.stamp_ns) / 1e9
        return apply_pose_error(self.odom_from_base, step)


class OdometryBuffer:
    """TF has no validity flag, so failures of the odometry are inferred from its poses.

    An outlier, or a jump such as an estimator's reset, is replaced by motion at constant velocity.
    A pose that repeats exactly while the robot was moving is that of a lost tracker, and is
    ignored.
    """

    def __init__(self) -> None:
        self._samples: list[OdometrySample] = []
        self._segment_index = 0
        self._previous_input: Array = np.eye(4)
        self._continuous_from_odom: Floats = np.eye(4)
        self._successive_jump_count = 0
        self._noise_m2 = 0.0  # the mean squared error of a position predicted from the previous one

    def add_pose(self, stamp_ns: int, odom_from_base: Array) -> None:
        """Add `odom_from_base`. Raise InputError unless it is a finite (4, 4) array."""
        if np.shape(odom_from_base) != (4, 4) or not np.isfinite(odom_from_base).all():
            raise InputError(f"odom_from_base must be a finite (4, 4) pose; got {odom_from_base}")
        if self._samples:
            newest = self._samples[-1]
            elapsed_s = (stamp_ns - newest.stamp_ns) / 1e9
            is_frozen = np.array_equal(odom_from_base, self._previous_input) and (
                np.linalg.norm(newest.velocity[:3]) > _MIN_MOVING_SPEED_M_S
            )
            if abs(elapsed_s) > _MAX_GAP_S:
                self._start_segment()
            elif is_frozen or elapsed_s <= 0:
                return
        self._previous_input = np.array(odom_from_base, float)
        pose, variance_m2 = self._remove_jump(stamp_ns, self._previous_input)
        velocity, velocity_std_m_s = np.zeros(6), 0.0
        if self._samples:
            earlier = self._samples[max(self._find_index(stamp_ns - _VELOCITY_BASELINE_NS) - 1, 0)]
            baseline_s = (stamp_ns - earlier.stamp_ns) / 1e9
            velocity = compute_pose_error(pose, earlier.odom_from_base) / baseline_s
            velocity_std_m_s = math.sqrt(self._noise_m2 / 3) / baseline_s
        self._samples.append(
            OdometrySample(
                stamp_ns, pose, velocity, velocity_std_m_s, variance_m2, self._segment_index
            )
        )
        del self._samples[:-_MAX_SAMPLE_COUNT]

    def interpolate_sample(self, stamp_ns: int) -> OdometrySample | None:
        """Return the odometry at `stamp_ns`, extrapolated briefly if it lags; None if unknown."""
        if not self._samples or stamp_ns < self._samples[0].stamp_ns:
            return None
        index = self._find_index(stamp_ns)
        if index == len(self._samples):
            newest = self._samples[-1]
            if (lag_s := (stamp_ns - newest.stamp_ns) / 1e9) > _MAX_EXTRAPOLATION_S:
                return None
            return newest._replace(
                stamp_ns=stamp_ns,
                odom_from_base=newest.extrapolate_pose(stamp_ns),
                variance_m2=newest.variance_m2 + _compute_extrapolation_variance_m2(lag_s),
            )
        if (later := self._samples[index]).stamp_ns == stamp_ns:
            return later
        earlier = self._samples[index - 1]
        velocity = compute_pose_error(later.odom_from_base, earlier.odom_from_base) * (
            1e9 / (later.stamp_ns - earlier.stamp_ns)
        )
        pose = earlier._replace(velocity=velocity).extrapolate_pose(stamp_ns)
        return later._replace(stamp_ns=stamp_ns, odom_from_base=pose)

    def _start_segment(self) -> None:
        self._samples.clear()
        self._segment_index, self._successive_jump_count = self._segment_index + 1, 0

    def _remove_jump(self, stamp_ns: int, odom_from_base: Floats) -> tuple[Floats, float]:
        """Return `odom_from_base` in the continuous frame, and the accumulated variance."""
        pose = self._continuous_from_odom @ odom_from_base
        if len(self._samples) < 2:  # there is no velocity yet
            return pose, 0.0
        newest = self._samples[-1]
        elapsed_s, predicted = (stamp_ns - newest.stamp_ns) / 1e9, newest.extrapolate_pose(stamp_ns)
        error = compute_pose_error(pose, predicted)
        half_squared_time_s2 = elapsed_s * (elapsed_s + _VELOCITY_BASELINE_NS / 1e9) / 2
        error_m = float(np.linalg.norm(error[:3]))
        min_jump_m = max(_MIN_JUMP_M, _MIN_JUMP_NOISE_RATIO * math.sqrt(self._noise_m2))
        is_jump = (
            error_m > min_jump_m + _MAX_ACCELERATION_M_S2 * half_squared_time_s2
            or np.linalg.norm(error[3:])
            > _MAX_ROTATION_NOISE_RAD + _MAX_ANGULAR_ACCELERATION_RAD_S2 * half_squared_time_s2
        )
        variance_m2 = newest.variance_m2 + _compute_extrapolation_variance_m2(elapsed_s)
        if not is_jump:
            self._successive_jump_count = 0
            self._noise_m2 += _NOISE_SMOOTHING * (error_m**2 - self._noise_m2)
            return pose, variance_m2
        self._successive_jump_count += 1
        if self._successive_jump_count == 2:  # the first was no outlier: the frame has moved
            self._continuous_from_odom = predicted @ invert_pose(odom_from_base)
        elif self._successive_jump_count > 2:  # the velocity is wrong, so it cannot replace jumps
            self._start_segment()
            return pose, 0.0
        return predicted, variance_m2 + min_jump_m**2 / 2

    def _find_index(self, stamp_ns: int) -> int:
        return bisect_left(self._samples, stamp_ns, key=lambda sample: sample.stamp_ns)


def _compute_extrapolation_variance_m2(duration_s: float) -> float:
    return (_ACCELERATION_STD_M_S2 * duration_s**2 / 2) ** 2
