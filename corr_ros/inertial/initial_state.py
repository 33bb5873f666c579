"""The filter's first state and covariance, from a batch alignment."""

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import (
    convert_rotation_to_vector,
    convert_vector_to_rotation,
    invert_pose,
)
from corr_ros.inertial.alignment import (
    ACCELEROMETER_BIAS_STD,
    RotationAlignment,
    TranslationAlignment,
)
from corr_ros.inertial.filter import InertialFilter
from corr_ros.inertial.preintegration import GRAVITY_M_S2
from corr_ros.inertial.state import (
    ACCELEROMETER_BIAS,
    GRAVITY,
    GYROSCOPE_BIAS,
    MOUNTING,
    POSITION,
    ROTATION,
    SCALE,
    SENSOR,
    STATE_SIZE,
    TIME_OFFSET,
    VELOCITY,
    NavigationState,
)

# The filter is rerun over the aligned poses, so these priors are much wider than the alignment's.
_POSITION_STD_M, _VELOCITY_STD_M_S, _ROTATION_STD_RAD = 0.1, 1.0, 0.05
_TILT_STD_RAD, _GRAVITY_MAGNITUDE_STD = 0.1, 0.03
_GYROSCOPE_BIAS_STD = 0.02
_MOUNTING_STD_RAD, _TIME_OFFSET_STD_S = 0.02, 0.01
UNKNOWN_SCALE_STD = 0.2
_PREVIOUS_VARIANCE_FACTOR = 4.0


def build_initial_state(
    times_s: Floats,
    poses: Floats,
    imu_from_camera: Floats,
    rotation: RotationAlignment,
    translation: TranslationAlignment,
    scale_prior: tuple[float, float] | None,
    previous: InertialFilter | None,
) -> tuple[NavigationState, Floats]:
    """Return the state at the first of two `poses` (map_from_camera), and its covariance.

    Biases, mounting and time offset continue from the `previous` filter, if there is one.
    """
    scale, scale_std = scale_prior or (translation.scale, UNKNOWN_SCALE_STD)
    stds = np.zeros(STATE_SIZE)
    stds[POSITION], stds[VELOCITY] = _POSITION_STD_M / scale, _VELOCITY_STD_M_S / scale
    stds[ROTATION], stds[MOUNTING], stds[SCALE] = _ROTATION_STD_RAD, _MOUNTING_STD_RAD, scale_std
    stds[GYROSCOPE_BIAS], stds[ACCELEROMETER_BIAS] = _GYROSCOPE_BIAS_STD, ACCELEROMETER_BIAS_STD
    # Without rotation, noise would drive the time offset; it stays fixed until it is observed.
    stds[TIME_OFFSET] = _TIME_OFFSET_STD_S * rotation.is_time_offset_observed
    covariance = np.diag(stds**2)
    vertical = np.outer(translation.gravity_m_s2, translation.gravity_m_s2) / GRAVITY_M_S2**2
    covariance[GRAVITY, GRAVITY] = (GRAVITY_M_S2 * _TILT_STD_RAD) ** 2 * (np.eye(3) - vertical)
    covariance[GRAVITY, GRAVITY] += _GRAVITY_MAGNITUDE_STD**2 * vertical
    biases = np.concatenate([rotation.gyroscope_bias_rad_s, np.zeros(3)])
    time_offset_s = rotation.time_offset_s
    if previous is not None and abs(previous.state.time_offset_s - time_offset_s) < 0.01:
        biases, time_offset_s = previous.state.biases, previous.state.time_offset_s
        imu_from_camera = previous.state.imu_from_camera
        covariance[SENSOR, SENSOR] = _PREVIOUS_VARIANCE_FACTOR * previous.covariance[SENSOR, SENSOR]
    camera_from_imu = invert_pose(imu_from_camera)
    camera_from_imu[:3, 3] /= scale
    first, second = poses @ camera_from_imu
    # The history corrects rotations to first order; the conversion orthonormalises them.
    state = NavigationState(
        time_s=float(times_s[0]) + time_offset_s,
        position=first[:3, 3],
        rotation=convert_vector_to_rotation(convert_rotation_to_vector(first[:3, :3])),
        velocity=(second[:3, 3] - first[:3, 3]) / (times_s[1] - times_s[0]),
        gravity_m_s2=translation.gravity_m_s2,
        biases=biases,
        imu_from_camera=imu_from_camera,
        time_offset_s=time_offset_s,
        units_per_m=1 / scale,
    )
    return state, covariance
