"""Online estimates of the intrinsic errors and readout time, from bundle adjustment."""

from typing import NamedTuple

import numpy as np

from corr_ros.frontend.projection_table import ProjectionTable
from corr_ros.frontend.ray_correction import FOCAL_SCALE_INDEX, IS_STEREO_INDEX, RAY_CORRECTION_SIZE
from corr_ros.geometry.arrays import Floats
from corr_ros.odometry.config import OdometryConfig

CALIBRATION_PARAMETER_COUNT = (
    4  # focal scale, radial term, depth offset, readout s per unit of ray y
)
READOUT_INDEX = 3

# Prior standard deviations. Neighbouring observations have correlated errors, so bundle adjustment
# overestimates their information; the first three priors are tighter than real calibrations to
# compensate.
_FOCAL_SCALE_STD = 1e-3
_RADIAL_STD = 3e-4  # as a shift of the ray in the image's corner
_MONOCULAR_RADIAL_STD = 1e-3  # without measured depths, that error bends the map
_DISPARITY_OFFSET_STD_PX = 0.03  # stereo only; a depth image is assumed to be unbiased
_READOUT_STD_S = 0.02  # from the top row to the bottom one
# Keyframes outside the window constrain the intrinsics. Only the readout time needs a recursive
# prior.
_READOUT_FORGETTING_FACTOR = 0.99  # fraction of the information retained per keyframe
_MIN_ROLLING_SHUTTER_STD = 1e-6


class AngularVelocityEstimate(NamedTuple):
    """The camera's angular velocity during one image, about its own axes."""

    rate_rad_s: Floats  # (3,)
    std_rad_s: float


class SelfCalibration:
    """Persists across maps until the camera changes. `baseline_m` is None except for stereo."""

    def __init__(
        self,
        config: OdometryConfig,
        projection_table: ProjectionTable,
        focal_px: float,
        baseline_m: float | None,
        is_monocular: bool = False,
    ) -> None:
        corner_radius = np.hypot(projection_table.width, projection_table.height) / 2 / focal_px
        offset_std = _DISPARITY_OFFSET_STD_PX / focal_px / baseline_m if baseline_m else 1e-9
        readout_std = _READOUT_STD_S * focal_px / projection_table.height
        radial_std = _MONOCULAR_RADIAL_STD if is_monocular else _RADIAL_STD
        prior_stds = np.array(
            [_FOCAL_SCALE_STD, radial_std / corner_radius**3, offset_std, readout_std]
        )
        self._initial_information = (prior_stds * (1 if config.self_calibrate else 1e-6)) ** -2.0
        self._is_stereo, self._window_length = baseline_m is not None, config.window
        self._information, self._mean = (
            self._initial_information.copy(),
            np.zeros(CALIBRATION_PARAMETER_COUNT),
        )
        self._readout_std = self._initial_information[READOUT_INDEX] ** -0.5
        self.parameters = np.zeros(CALIBRATION_PARAMETER_COUNT)

    def predict_ray_correction(self, angular_velocity: AngularVelocityEstimate) -> Floats:
        """Return the (7,) ray correction of an image taken at `angular_velocity`."""
        ray_correction = np.empty(RAY_CORRECTION_SIZE)
        ray_correction[:FOCAL_SCALE_INDEX], ray_correction[FOCAL_SCALE_INDEX:IS_STEREO_INDEX] = (
            self.parameters[READOUT_INDEX] * angular_velocity.rate_rad_s,
            self.parameters[:READOUT_INDEX],
        )
        ray_correction[IS_STEREO_INDEX] = self._is_stereo
        return ray_correction

    def compute_rolling_shutter_information(
        self, angular_velocity: AngularVelocityEstimate, is_readout_fixed: bool = False
    ) -> float:
        """Return the inverse variance of each component of the predicted
        rolling-shutter rotation.
        """
        rotation_std = (
            abs(self.parameters[READOUT_INDEX]) + self._readout_std
        ) * angular_velocity.std_rad_s + _MIN_ROLLING_SHUTTER_STD
        if not is_readout_fixed:
            rotation_std += self._readout_std * np.sqrt(
                angular_velocity.rate_rad_s @ angular_velocity.rate_rad_s
            )
        return float(rotation_std**-2)

    def compute_prior(self) -> tuple[Floats, Floats]:
        """Return the (4,) prior information and the (4,) gradient of its cost at `parameters`."""
        return self._information, self._information * (self.parameters - self._mean)

    def update_parameters(self, step: Floats, readout_information: float) -> None:
        """Apply bundle adjustment's `step` (4,). `readout_information` includes the prior's."""
        self.parameters = self.parameters + step
        self._readout_std = readout_information**-0.5
        # Each keyframe takes part in as many adjustments as the window is long.
        weight, previous_information = 1 / self._window_length, self._information[READOUT_INDEX]
        updated_information = previous_information + weight * (
            readout_information - previous_information
        )
        readout_change = self.parameters[READOUT_INDEX] - self._mean[READOUT_INDEX]
        self._mean[READOUT_INDEX] += (
            readout_change * weight * readout_information / updated_information
        )
        self._information[READOUT_INDEX] = max(
            _READOUT_FORGETTING_FACTOR * updated_information,
            self._initial_information[READOUT_INDEX],
        )
