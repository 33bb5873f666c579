"""The sliding window of bundle adjustment: its free keyframes and their priors."""

from typing import Protocol

import numpy as np

from corr_ros.core.jit import compile_fast_kernel
from corr_ros.frontend.ray_correction import correct_rays
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.odometry.bundle_adjustment import BundleProblem, adjust_bundle
from corr_ros.odometry.local_map import LocalMap
from corr_ros.odometry.residuals import CAMERA_STATE_SIZE, ROLLING_SHUTTER_COLUMN
from corr_ros.odometry.self_calibration import CALIBRATION_PARAMETER_COUNT, READOUT_INDEX

_FIXED_INFORMATION = 1e18  # fixes a parameter
_SCALE_INFORMATION = 1e8  # of the logarithm of a new monocular map's scale


class PoseFactor(Protocol):
    """A cost on the poses (K, 4, 4) of the window's free keyframes, such as an IMU's."""

    def add_to_prior(self, prior: Floats, poses: Floats) -> None: ...

    def apply_adjustment(self, before: Floats, after: Floats) -> None: ...


def adjust_window(
    local_map: LocalMap,
    window_length: int,
    is_rotation_only: bool,
    is_monocular: bool,
    factor: PoseFactor | None,
) -> None:
    """Optimise the newest `window_length` keyframes of `local_map`; its oldest pose stays fixed.

    With `is_rotation_only`, positions and the self-calibration are fixed too.
    """
    free_slots = local_map.active_slots[-window_length:]
    if len(local_map.active_slots) < 2:
        return
    landmark_indices = _prepare_landmarks(
        local_map.landmarks,
        local_map.find_observed_landmarks(free_slots),
        local_map.max_known_variance,
    )
    origin = local_map.poses[free_slots[-1]].copy()
    poses = invert_pose(origin) @ local_map.poses
    problem = BundleProblem(
        local_map.landmarks,
        local_map.observations,
        poses,
        local_map.ray_corrections,
        local_map.noise_px,
    )
    prior = _build_prior(local_map, free_slots, is_rotation_only)
    if is_monocular and not is_rotation_only and len(local_map.active_slots) <= window_length + 1:
        _fix_scale(prior, poses[free_slots, :3, 3], poses[local_map.active_slots[0], :3, 3])
    initial_poses = local_map.poses[free_slots]
    if factor is not None:
        factor.add_to_prior(prior, initial_poses)
    is_established = len(local_map.active_slots) >= 2 * window_length
    calibration_update = adjust_bundle(
        problem, landmark_indices, np.array(free_slots), prior, is_established
    )
    correct_rays(local_map.landmarks, local_map.stored_indices, local_map.ray_corrections)
    if not is_rotation_only:
        local_map.calibration.update_parameters(*calibration_update)
    local_map.poses[free_slots] = origin @ poses[free_slots]
    if factor is not None:
        factor.apply_adjustment(initial_poses, local_map.poses[free_slots])


@compile_fast_kernel
def _prepare_landmarks(landmarks: Array, indices: Array, max_known_variance: float) -> Array:
    """Return those `indices` that a keyframe other than their host observes; overwrite `indices`.

    A known depth's prior is recentred, so that it adds no bias and only fixes a monocular scale.
    """
    count = 0
    for index in indices:
        landmark = landmarks[index]
        if landmark.variance < max_known_variance:
            landmark.prior_inverse_depth = landmark.inverse_depth
        is_covisible = landmark.observer_mask & ~(1 << landmark.host) != 0
        indices[count], count = index, count + is_covisible
    return indices[:count]


def _fix_scale(prior: Floats, positions: Floats, centre: Floats) -> None:
    """Add to `prior` that the free `positions` (K, 3) are not scaled about the fixed `centre`.

    Until two keyframes are fixed, only the landmarks' weak depth priors would determine the scale.
    Each adjustment would change it by percents, which would distort the poses already reported.
    """
    offsets, jacobian = positions - centre, np.zeros(len(prior))
    blocks = jacobian[: CAMERA_STATE_SIZE * len(positions)].reshape(len(positions), -1)
    blocks[:, :3], blocks[:, 3:6] = offsets, np.cross(positions, offsets)
    jacobian /= np.square(offsets).sum() + 1e-12
    prior[:, :-1] += _SCALE_INFORMATION * np.outer(jacobian, jacobian)


def _build_prior(local_map: LocalMap, free_slots: list[int], is_rotation_only: bool) -> Floats:
    """Return the prior, which ties each rolling-shutter rotation to angular velocity * readout."""
    calibration, calibration_offset = local_map.calibration, CAMERA_STATE_SIZE * len(free_slots)
    size = calibration_offset + CALIBRATION_PARAMETER_COUNT
    prior, readout_index = np.zeros((size, size + 1)), calibration_offset + READOUT_INDEX
    information, prior[calibration_offset:, -1] = calibration.compute_prior()
    prior[calibration_offset:, calibration_offset:-1] = np.diag(information)
    velocities = [local_map.keyframes[slot].angular_velocity for slot in free_slots]
    weights = np.array(
        [
            [calibration.compute_rolling_shutter_information(velocity, is_readout_fixed=True)]
            for velocity in velocities
        ]
    )
    diagonal, rates = (
        np.full((len(free_slots), CAMERA_STATE_SIZE), 1e-3),
        np.zeros((len(free_slots), CAMERA_STATE_SIZE)),
    )
    diagonal[:, ROLLING_SHUTTER_COLUMN:] = weights
    rates[:, ROLLING_SHUTTER_COLUMN:] = [velocity.rate_rad_s for velocity in velocities]
    errors = -calibration.parameters[READOUT_INDEX] * rates
    errors[:, ROLLING_SHUTTER_COLUMN:] += local_map.ray_corrections[free_slots, :3]
    couplings = -(weights * rates).ravel()
    prior[:calibration_offset, readout_index] = prior[readout_index, :calibration_offset] = (
        couplings
    )
    prior[:calibration_offset, -1] = (weights * errors).ravel()
    prior[readout_index, readout_index] -= couplings @ rates.ravel()
    prior[readout_index, -1] += couplings @ errors.ravel()
    if is_rotation_only:
        # Parallax that is modelled as rotation would bias the intrinsics.
        prior[calibration_offset:, calibration_offset:-1] = _FIXED_INFORMATION * np.eye(
            CALIBRATION_PARAMETER_COUNT
        )
        diagonal[:, :3] = _FIXED_INFORMATION
    if free_slots[0] == local_map.active_slots[0]:
        diagonal[0, :ROLLING_SHUTTER_COLUMN] = _FIXED_INFORMATION
    prior.flat[: calibration_offset * (size + 2) : size + 2] = diagonal
    return prior
