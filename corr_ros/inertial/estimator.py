"""The life cycle of inertial fusion: initialisation, filtering, and restarts after a fault."""

import math

import numpy as np

from corr_ros.core.estimates import ScaleEstimate
from corr_ros.core.measurements import ImuCalibration, ImuData
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.mounting import rotate_covariance
from corr_ros.inertial.alignment import (
    RotationAlignment,
    TranslationAlignment,
    align_rotations,
    align_translations,
)
from corr_ros.inertial.dead_reckoning import DeadReckoning
from corr_ros.inertial.filter import InertialFilter, NoiseModel, Prediction
from corr_ros.inertial.history import PoseHistory
from corr_ros.inertial.initial_state import UNKNOWN_SCALE_STD, build_initial_state
from corr_ros.inertial.samples import MAX_TIME_OFFSET_S, ImuSampleBuffer, check_gravity_magnitude
from corr_ros.inertial.state import SCALE, NavigationState

_BUFFER_S = 11.0
_MIN_POSE_INTERVAL_S = 0.02
_ALIGNMENT_INTERVAL_S, _MONITOR_INTERVAL_S = 0.25, 1.0
_POSE_VARIANCE_FACTOR, _MIN_POSE_STD_RAD = 4.0, 1e-4
_MONOCULAR_SCALE_DRIFT, _METRIC_SCALE_DRIFT = 0.005, 0.001
_METRIC_SCALE_PRIOR = ScaleEstimate(1.0, 0.01)  # the error of a baseline or of a depth sensor
_MAX_INITIAL_SCALE_STD, _MAX_METRIC_SCALE_STD = 0.06, 0.025
_MAX_CONSISTENT_VARIANCE_FACTOR, _MAX_VARIANCE_FACTOR = 50.0, 500.0
_MAX_EXTRAPOLATION_S = MAX_TIME_OFFSET_S + 0.03
_INCONSISTENT_MESSAGE = "the IMU contradicts the camera's motion; check its mounting and its clock"


class InertialEstimator:
    """Fuses IMU samples with the poses of one visual map at a time."""

    def __init__(
        self,
        calibration: ImuCalibration,
        origin_ns: int,
        window_length: int,
        is_metric: bool,
    ) -> None:
        self._buffer = ImuSampleBuffer(calibration, origin_ns, _BUFFER_S)
        self.error_message = ""
        self._window_length, self._is_map_metric = window_length, is_metric
        self._has_valid_samples = self._is_time_offset_observed = False
        self._filter: InertialFilter | None = None
        self._previous_filter: InertialFilter | None = None  # supplies the sensor's calibration
        self._fused_until_s = self._next_check_s = -math.inf
        self._inverse_depth = 1.0
        # The last prediction, after the state and the time from which it was computed.
        self._cached_prediction: tuple[tuple[NavigationState, float], Prediction] | None = None
        self._dead_reckoning: DeadReckoning | None = None
        self.start_map()

    def start_map(self, should_dead_reckon: bool = False) -> None:
        """Discard the previous map's state; with `should_dead_reckon`, keep predicting in it."""
        if not should_dead_reckon:
            self._dead_reckoning = None
        elif self._dead_reckoning is None and (current := self._get_consistent_filter()):
            self._dead_reckoning = DeadReckoning(current, self._noise)
        self._stop_filter()
        self._history = PoseHistory(self._window_length)
        # None until the motion has made it observable.
        self.scale = _METRIC_SCALE_PRIOR if self._is_map_metric else None

    @property
    def is_dead_reckoning(self) -> bool:
        return self._dead_reckoning is not None

    def stop_dead_reckoning(self) -> None:
        self._dead_reckoning = None

    def add_samples(self, batches: list[ImuData], stamp_ns: int) -> None:
        """Append the new samples of `batches`, and check them for a frame at `stamp_ns`."""
        error_message, self._cached_prediction = self._buffer.add_samples(batches, stamp_ns), None
        self._has_valid_samples = not error_message
        if error_message:
            self.error_message = error_message
            self._stop_filter()
            self.stop_dead_reckoning()
        elif self._filter is not None:
            time_s = self._buffer.convert_to_seconds(stamp_ns)
            self._filter.advance_state(self._samples, time_s, self._noise)

    def predict_pose(self, stamp_ns: int) -> Prediction | None:
        """Return the prediction for a frame at `stamp_ns`, if the IMU is reliable until then."""
        time_s, inertial_filter = (
            self._buffer.convert_to_seconds(stamp_ns),
            self._get_consistent_filter(),
        )
        if not self._has_valid_samples or time_s > self._samples[-1, 0] + _MAX_EXTRAPOLATION_S:
            return None
        if self._dead_reckoning is not None:
            return self._dead_reckoning.predict_state(self._samples, time_s)
        if inertial_filter is None:
            return None
        prediction = inertial_filter.predict_state(self._samples, time_s, self._noise)
        self._cached_prediction = (inertial_filter.state, time_s), prediction
        return prediction

    def add_pose(
        self,
        stamp_ns: int,
        pose: Floats,
        covariance: Floats,
        inverse_depth: float,
        has_translation: bool,
        is_keyframe: bool,
    ) -> None:
        """Fuse the tracked `pose` (map_from_camera), with `covariance` in the camera's axes."""
        time_s, history = self._buffer.convert_to_seconds(stamp_ns), self._history
        if not is_keyframe and (history.times_s[-1:] > time_s - _MIN_POSE_INTERVAL_S).any():
            return
        floor = _MIN_POSE_STD_RAD**2 * np.diag(np.repeat([inverse_depth**-2, 1.0], 3))
        covariance = _POSE_VARIANCE_FACTOR * rotate_covariance(pose, covariance) + floor
        if has_translation != history.has_translation:  # a pure rotation may have absorbed parallax
            history.remove_poses(time_s)
            history.has_translation = has_translation
        history.add_pose(time_s, pose, covariance)
        self._inverse_depth = inverse_depth
        if is_keyframe:
            old_from_new = history.add_keyframe(time_s)
            if self._filter is not None:
                self._filter.change_parameters(old_from_new)
        if not has_translation:  # initialising the depths replaces the keyframes
            history.keyframe_count = 0
        if self._dead_reckoning is not None and self.scale is None:
            self.scale = self._dead_reckoning.measure_scale(history, inverse_depth)
        self._fuse_poses(np.flatnonzero(history.times_s > self._fused_until_s))

    def check_alignment(self, stamp_ns: int) -> None:
        """Periodically measure the noise, and initialise the filter or name a fault if needed."""
        time_s, samples, history = (
            self._buffer.convert_to_seconds(stamp_ns),
            self._samples,
            self._history,
        )
        if not self._has_valid_samples or time_s < self._next_check_s:
            return
        is_starting = self._filter is None and len(history.times_s) < 60
        self._next_check_s = time_s + (
            _ALIGNMENT_INTERVAL_S if is_starting else _MONITOR_INTERVAL_S
        )
        self._buffer.update_noise_densities(time_s)
        if self._get_consistent_filter() is not None and self._is_time_offset_observed:
            return
        indices = history.select_spaced_indices(
            samples[0, 0] + MAX_TIME_OFFSET_S, samples[-1, 0] - MAX_TIME_OFFSET_S
        )
        recent = self._buffer.select_recent_samples(time_s)
        if len(indices) >= 3 and (
            error_message := check_gravity_magnitude(recent) or self._align(indices)
        ):
            self.error_message = error_message
            self._stop_filter()

    def linearise_factor(self, keyframe_count: int) -> tuple[Floats, Floats] | None:
        """Return the information and gradient of the IMU's cost on the newest keyframes' steps."""
        if (inertial_filter := self._get_consistent_filter()) is None:
            return None
        columns = slice(-6 * (min(keyframe_count, self._history.keyframe_count) + 1), -6)
        return inertial_filter.information[columns, columns], inertial_filter.gradient[columns]

    def apply_steps(self, steps: Floats) -> None:
        """Account for the `steps` (K, 6) by which bundle adjustment moved the newest keyframes."""
        parameters = self._history.correct_poses(
            steps[max(len(steps) - self._history.keyframe_count, 0) :]
        )
        if self._filter is not None:
            self._filter.shift_parameters(parameters)

    @property
    def _samples(self) -> Floats:
        return self._buffer.samples

    @property
    def _noise(self) -> NoiseModel:
        scale_drift = _METRIC_SCALE_DRIFT if self._is_map_metric else _MONOCULAR_SCALE_DRIFT
        return NoiseModel(*self._buffer.noise_densities, self._inverse_depth, scale_drift)

    def _get_consistent_filter(self) -> InertialFilter | None:
        if self._filter is None or self._filter.variance_factor > _MAX_CONSISTENT_VARIANCE_FACTOR:
            return None
        return self._filter if self.scale is not None else None

    def _stop_filter(self) -> None:
        self._previous_filter = self._get_consistent_filter() or self._previous_filter
        self._filter = None

    def _fuse_poses(self, indices: Array) -> None:
        """Fuse the history's poses `indices`, as far as the samples cover them."""
        if (inertial_filter := self._filter) is None:
            return
        history = self._history
        for index in indices:
            time_s = float(history.times_s[index])
            if time_s + inertial_filter.state.time_offset_s > self._samples[-1, 0] + 0.01:
                break
            key, prediction = self._cached_prediction or (None, None)
            if prediction is None or key != (inertial_filter.state, time_s):
                prediction = inertial_filter.predict_state(self._samples, time_s, self._noise)
            inertial_filter.fuse_pose(
                prediction,
                history.poses[index],
                history.covariances[index],
                history.compute_weights(time_s),
            )
            self._fused_until_s = time_s
            if not inertial_filter.variance_factor < _MAX_VARIANCE_FACTOR:
                self.error_message, self._filter = _INCONSISTENT_MESSAGE, None
                history.remove_poses(time_s - 1)  # the next alignment names the cause
                if self.scale is not None and not self._is_map_metric:  # or the map is at fault
                    self.scale = ScaleEstimate(self.scale.metres_per_unit, UNKNOWN_SCALE_STD)
                return
        scale_std = math.sqrt(inertial_filter.covariance[SCALE, SCALE])
        is_consistent = inertial_filter.variance_factor < _MAX_CONSISTENT_VARIANCE_FACTOR
        is_known = self.scale is not None or scale_std < _MAX_METRIC_SCALE_STD
        if is_consistent and is_known and not self._is_map_metric:
            self.scale = ScaleEstimate(1 / inertial_filter.state.units_per_m, scale_std)

    def _align(self, indices: Array) -> str:
        """Align the history's poses `indices` with the samples. Return a fault, or ""."""
        history, known = self._history, self._get_consistent_filter() or self._previous_filter
        mounting = (known.state if known else self._buffer.calibration).imu_from_camera
        rotation = align_rotations(
            self._samples,
            history.times_s[indices],
            history.poses[indices],
            mounting,
            known.state.time_offset_s if known else 0.0,
        )
        if isinstance(rotation, str):
            return rotation
        if not (rotation.is_conclusive or self._is_time_offset_observed):
            return ""
        if self._get_consistent_filter() is not None and not rotation.is_time_offset_observed:
            return ""
        self.error_message = ""
        if not history.has_translation or len(indices) < (3 if self.scale else 8):
            return ""
        times_s, poses = history.times_s[indices], history.poses[indices]
        position_variances = history.covariances[indices, :3, :3].diagonal(0, 1, 2).max(axis=1)
        position_std = math.sqrt(np.median(position_variances))
        translation = align_translations(
            self._samples, times_s, poses, mounting, rotation, self.scale, position_std
        )
        if isinstance(translation, str):
            return translation
        if self.scale is not None or translation.scale_relative_std < _MAX_INITIAL_SCALE_STD:
            self._start_filter(int(indices[0]), rotation, translation)
        return ""

    def _start_filter(
        self, index: int, rotation: RotationAlignment, translation: TranslationAlignment
    ) -> None:
        """Start the filter at the history's pose `index`, and run it over the later poses."""
        history = self._history
        # Until the time offset is observed, the calibration of an earlier run may be biased.
        previous = self._previous_filter if self._is_time_offset_observed else None
        self._is_time_offset_observed |= rotation.is_time_offset_observed
        state, covariance = build_initial_state(
            history.times_s[index : index + 2],
            history.poses[index : index + 2],
            self._buffer.calibration.imu_from_camera,
            rotation,
            translation,
            self.scale,
            previous,
        )
        self._filter = InertialFilter(state, covariance, history.parameter_count)
        self._fuse_poses(np.arange(index + 1, len(history.times_s)))
