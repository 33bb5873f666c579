"""An error-state Kalman filter on visual poses, which also yields the IMU factor of the window.

The state is linear in corrections of the window's keyframe poses. The filter carries that
derivative, so its innovations form a quadratic cost on the corrections, from which velocity,
biases, gravity, scale and calibration are eliminated (Friedland, 1969).
"""

import math
from typing import NamedTuple

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import convert_rotation_to_vector, make_skew_matrix
from corr_ros.inertial.preintegration import preintegrate
from corr_ros.inertial.state import (
    ACCELEROMETER_BIAS,
    GRAVITY,
    GYROSCOPE_BIAS,
    MOUNTING,
    POSITION,
    ROTATION,
    SCALE,
    STATE_SIZE,
    TIME_OFFSET,
    VELOCITY,
    NavigationState,
)

_IDENTITY, _POSE_IDENTITY, _STATE_IDENTITY = np.eye(3), np.eye(6), np.eye(STATE_SIZE)
_GYROSCOPE_BIAS_WALK, _ACCELEROMETER_BIAS_WALK = 1e-4, 3e-3  # per sqrt(s)
_GAIN_ERROR = 0.002  # of both sensors, per sqrt(s)
# The visual map drifts against the IMU, per sqrt(s) of motion at the current speed.
_POSITION_DRIFT, _ROTATION_DRIFT_PER_PARALLAX = 0.003, 0.002
# Below this, in m/s^2, noise dominates the measured acceleration and would shrink the scale.
_MIN_SCALE_ACCELERATION = 0.1
_OUTLIER_THRESHOLD = 22.0  # chi-square of six degrees of freedom
_ADAPTATION_TIME_S = 1.0
_MAX_STEP_S = 1.5  # of one prediction


class NoiseModel(NamedTuple):
    gyroscope_density: float
    accelerometer_density: float
    inverse_depth: float  # typical of the scene, per map unit
    scale_drift: float  # relative, per square root of parallax


class Prediction(NamedTuple):
    state: NavigationState
    covariance: Floats
    transition: Floats  # the derivative of the error state by the previous one
    pose_jacobian: Floats  # (6, STATE_SIZE) of the camera's position and rotation in map axes

    @property
    def pose_covariance(self) -> Floats:
        return np.asarray(self.pose_jacobian @ self.covariance @ self.pose_jacobian.T)


class InertialFilter:
    def __init__(self, state: NavigationState, covariance: Floats, parameter_count: int) -> None:
        self.state, self.covariance = state, covariance
        # The innovations' variance over the modelled one. All noise is multiplied by it.
        self.variance_factor = 1.0
        self.sensitivity = np.zeros((STATE_SIZE, parameter_count))
        self.information = np.zeros((parameter_count, parameter_count))
        self.gradient = np.zeros(parameter_count)

    def predict_state(self, samples: Floats, time_s: float, noise: NoiseModel) -> Prediction:
        """Return the prediction for the camera's `time_s`, without changing the filter."""
        before = self.state
        end_s = max(time_s + before.time_offset_s, before.time_s + 1e-6)
        step = preintegrate(samples, before.time_s, end_s, before.biases)
        after, duration_s = before.propagate(step, end_s), end_s - before.time_s
        units, rotation = before.units_per_m, before.rotation
        velocity_skew = make_skew_matrix(units * rotation @ step.velocity)
        transition = _STATE_IDENTITY.copy()
        transition[POSITION, ROTATION] = -make_skew_matrix(units * rotation @ step.position)
        transition[POSITION, VELOCITY] = duration_s * _IDENTITY
        transition[POSITION, GRAVITY] = units * duration_s**2 / 2 * _IDENTITY
        transition[POSITION, ACCELEROMETER_BIAS] = -units * rotation @ step.rotation_double_integral
        transition[ROTATION, GYROSCOPE_BIAS] = integral = -rotation @ step.rotation_integral
        transition[VELOCITY, ROTATION] = -velocity_skew
        transition[VELOCITY, GRAVITY] = units * duration_s * _IDENTITY
        transition[VELOCITY, GYROSCOPE_BIAS] = coupling = -velocity_skew @ integral / 2
        transition[POSITION, GYROSCOPE_BIAS] = duration_s / 3 * coupling
        transition[VELOCITY, ACCELEROMETER_BIAS] = units * integral
        velocity_change = after.velocity - before.velocity
        acceleration = math.hypot(*velocity_change) / (units * duration_s)
        noise_std = noise.accelerometer_density / math.sqrt(duration_s)
        if acceleration > max(_MIN_SCALE_ACCELERATION, 3.5 * noise_std):
            transition[VELOCITY, SCALE] = velocity_change
            transition[POSITION, SCALE] = (
                after.position - before.position - duration_s * before.velocity
            )
        rate = after.rotation @ step.angular_velocity
        process_noise = _build_process_noise(
            after, duration_s, math.hypot(*rate), acceleration, noise, self.variance_factor
        )
        lever_skew, jacobian = make_skew_matrix(after.lever_arm), _STATE_IDENTITY[:6].copy()
        jacobian[POSITION, ROTATION], jacobian[ROTATION, MOUNTING] = -lever_skew, after.rotation
        jacobian[POSITION, TIME_OFFSET] = after.velocity - lever_skew @ rate
        jacobian[ROTATION, TIME_OFFSET], jacobian[POSITION, SCALE] = rate, after.lever_arm
        covariance = transition @ self.covariance @ transition.T + process_noise
        return Prediction(after, covariance, transition, jacobian)

    def advance_state(self, samples: Floats, time_s: float, noise: NoiseModel) -> None:
        """Apply time updates, so that a prediction for `time_s` needs only the recent samples."""
        while (state_s := self.state.time_s - self.state.time_offset_s) < time_s - _MAX_STEP_S:
            prediction = self.predict_state(samples, state_s + _MAX_STEP_S / 3, noise)
            self.state, self.covariance = prediction.state, prediction.covariance
            self.sensitivity = prediction.transition @ self.sensitivity

    def fuse_pose(
        self, prediction: Prediction, pose: Floats, pose_covariance: Floats, weights: Floats
    ) -> None:
        """Advance to `prediction`, and correct it with the visual `pose` (map_from_camera).

        `pose_covariance` (6, 6) is in map axes. The pose moves with the window's 6-vector
        parameters in proportion to `weights`.
        """
        predicted, jacobian = prediction.state.map_from_camera, prediction.pose_jacobian
        rotation_error = convert_rotation_to_vector(pose[:3, :3] @ predicted[:3, :3].T)
        innovation = np.concatenate([pose[:3, 3] - predicted[:3, 3], rotation_error])
        cross_covariance = prediction.covariance @ jacobian.T
        covariance = jacobian @ cross_covariance + self.variance_factor * pose_covariance
        information = np.linalg.inv(covariance)
        squared_distance = float(innovation @ information @ innovation)
        information /= max(squared_distance / _OUTLIER_THRESHOLD, 1.0)
        gain = cross_covariance @ information
        sensitivity = prediction.transition @ self.sensitivity
        innovation_jacobian = -jacobian @ sensitivity
        innovation_jacobian += (_POSE_IDENTITY[:, None] * weights[:, None]).reshape(6, -1)
        weighted_jacobian = innovation_jacobian.T @ information
        self.information += weighted_jacobian @ innovation_jacobian
        self.gradient += weighted_jacobian @ innovation
        self.sensitivity = sensitivity + gain @ innovation_jacobian
        blend = min((prediction.state.time_s - self.state.time_s) / _ADAPTATION_TIME_S, 0.2)
        ratio = min(squared_distance, 4 * _OUTLIER_THRESHOLD) / 6
        self.variance_factor = max(self.variance_factor * (1 + blend * (ratio - 1)), 1.0)
        self.state = prediction.state.apply_correction(gain @ innovation)
        covariance = prediction.covariance - gain @ cross_covariance.T
        self.covariance = (covariance + covariance.T) / 2

    def shift_parameters(self, steps: Floats) -> None:
        """Account for poses that have been moved by the parameters `steps`."""
        self.state = self.state.apply_correction(self.sensitivity @ steps)
        self.gradient += self.information @ steps

    def change_parameters(self, old_from_new: Floats) -> None:
        """Substitute new parameters, of which the old ones are the linear map `old_from_new`."""
        self.sensitivity = self.sensitivity @ old_from_new
        self.information = old_from_new.T @ self.information @ old_from_new
        self.gradient = self.gradient @ old_from_new


def _build_process_noise(
    state: NavigationState,
    duration_s: float,
    rate_rad_s: float,
    acceleration_m_s2: float,
    noise: NoiseModel,
    variance_factor: float,
) -> Floats:
    """Return the covariance that `duration_s` adds: the IMU's noise and the map's drift."""
    speed = math.hypot(*state.velocity)
    gyroscope = noise.gyroscope_density**2 + (_GAIN_ERROR * rate_rad_s) ** 2
    accelerometer = noise.accelerometer_density**2 + (_GAIN_ERROR * acceleration_m_s2) ** 2
    accelerometer *= variance_factor * state.units_per_m**2
    variances = np.zeros(STATE_SIZE)
    variances[POSITION] = accelerometer * duration_s**2 / 3 + (_POSITION_DRIFT * speed) ** 2
    variances[ROTATION], variances[VELOCITY] = variance_factor * gyroscope, accelerometer
    variances[GYROSCOPE_BIAS] = _GYROSCOPE_BIAS_WALK**2
    variances[ACCELEROMETER_BIAS] = _ACCELEROMETER_BIAS_WALK**2
    # A drift of the map's rotation or scale changes several states at once.
    parallax_rate = speed * noise.inverse_depth
    drift = np.zeros((STATE_SIZE, 4))
    drift[ROTATION, :3], drift[VELOCITY, :3] = _IDENTITY, -make_skew_matrix(state.velocity)
    drift[GRAVITY, :3] = -make_skew_matrix(state.gravity_m_s2)
    drift[VELOCITY, 3], drift[SCALE, 3] = state.velocity, 1.0
    drift[:, :3] *= _ROTATION_DRIFT_PER_PARALLAX * parallax_rate
    drift[:, 3] *= noise.scale_drift * math.sqrt(parallax_rate)
    covariance = np.diag(variances) + drift @ drift.T
    cross_covariance = accelerometer * duration_s / 2 * _IDENTITY
    covariance[POSITION, VELOCITY] = covariance[VELOCITY, POSITION] = cross_covariance
    return np.asarray(duration_s * covariance)
