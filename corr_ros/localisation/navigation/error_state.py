"""The covariance of an error-state Kalman filter that map fixes update.

Six elements are appended to the state: the error that successive fixes share. It comes from the
relief and the changes of the ground in view, so it is a Gauss-Markov process over the distance
flown, normalised by each fix's own covariance. Without it, hovering would reduce the covariance
to zero.

A fix's covariance covers the heavy tail of its errors, so it exceeds the typical one. The filter
reduces it as far as the innovations over new ground allow.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.localisation.pinhole import compute_pose_error
from corr_ros.localisation.pose_filter import PoseWithCovariance

_SHARED_VARIANCE_FRACTION = 0.6  # of a fix's covariance
_MIN_VARIANCE_FACTOR = 0.2  # calibrated on rendered flights; innovations omit the shared error
_ADAPTATION_RATE, _MAX_ADAPTATION_STEP = 0.5, 0.1  # per correlation distance, and per fix
_MIN_INDEPENDENT_DECAY = 0.08  # of the shared error's correlation, between two fixes
_TYPICAL_CHI_SQUARE_GATE, _CHI_SQUARE_GATE = 16.8, 30.0  # six degrees of freedom
_UNKNOWN_POSE_STDS = [1e3] * 3 + [3.0] * 3  # m and rad
_SYNCHRONISATION_COVARIANCE = np.diag([0.1] * 3 + [math.radians(0.1)] * 3) ** 2


class PoseMeasurement(NamedTuple):
    """A map fix of the camera."""

    estimate: PoseWithCovariance
    correlation_distance_m: float  # of the error that it shares with other fixes


@dataclass(frozen=True, slots=True, eq=False)
class ErrorState:
    """Of a state with N elements, whose first six are a position and a rotation."""

    covariance: Floats  # (N + 6, N + 6)
    pose_jacobian: Floats  # (6, N) of the camera's pose
    fix_error: Floats  # (6,)
    correlation_distance_m: float = math.inf
    fix_count: int = 0
    fix_correlation: float = 1.0  # of the shared error, between the last fix and this state
    variance_factor: float = 1.0  # of a typical fix, relative to its covariance

    @classmethod
    def from_unknown_pose(cls, other_stds: list[float], pose_jacobian: Floats) -> "ErrorState":
        """Return the prior of a first fix. `other_stds` are those of the N - 6 other elements."""
        stds = [*_UNKNOWN_POSE_STDS, *other_stds, *np.ones(6)]
        return cls(np.diag(stds) ** 2, pose_jacobian, np.zeros(6))

    @property
    def pose_covariance(self) -> Floats:
        return np.asarray(self.pose_jacobian @ self.covariance[:-6, :-6] @ self.pose_jacobian.T)

    def propagate_covariance(
        self, transition: Floats, noise: Floats, pose_jacobian: Floats, distance_m: float
    ) -> "ErrorState":
        """Apply the (N, N) `transition` and `noise` of a motion over `distance_m`."""
        correlation = math.exp(-distance_m / self.correlation_distance_m)
        identity = np.eye(len(self.covariance))
        full_transition, full_noise = correlation * identity, (1 - correlation**2) * identity
        full_transition[:-6, :-6], full_noise[:-6, :-6] = transition, noise
        return replace(
            self,
            covariance=full_transition @ self.covariance @ full_transition.T + full_noise,
            pose_jacobian=pose_jacobian,
            fix_error=correlation * self.fix_error,
            fix_correlation=correlation * self.fix_correlation,
        )

    def fuse_fix(
        self, map_from_camera: Floats, fix: PoseMeasurement
    ) -> "tuple[Floats, ErrorState] | None":
        """Return the (N,) correction of a state that predicts `map_from_camera`, and the posterior.

        Return None if `fix` fails the chi-square gate with its full covariance.
        """
        return self._fuse_scaled_fix(
            map_from_camera, fix, self.variance_factor, _TYPICAL_CHI_SQUARE_GATE
        ) or self._fuse_scaled_fix(map_from_camera, fix, 1.0, _CHI_SQUARE_GATE)

    def _fuse_scaled_fix(
        self, map_from_camera: Floats, fix: PoseMeasurement, variance_factor: float, gate: float
    ) -> "tuple[Floats, ErrorState] | None":
        covariance = variance_factor * fix.estimate.covariance
        shared_covariance = _SHARED_VARIANCE_FRACTION * covariance
        # The other error decorrelates quickly but not at once, so closer fixes get less weight.
        independence = min(
            max((1 - self.fix_correlation) / _MIN_INDEPENDENT_DECAY, variance_factor), 1
        )
        noise = (covariance - shared_covariance) / independence + _SYNCHRONISATION_COVARIANCE
        jacobian = np.hstack([self.pose_jacobian, np.linalg.cholesky(shared_covariance)])
        innovation = compute_pose_error(fix.estimate.pose, map_from_camera)
        innovation -= jacobian[:, -6:] @ self.fix_error
        information = np.linalg.inv(jacobian @ self.covariance @ jacobian.T + noise)
        if not (chi_square := float(innovation @ information @ innovation)) < gate:
            return None
        gain = self.covariance @ jacobian.T @ information
        correction, complement = gain @ innovation, np.eye(len(gain)) - gain @ jacobian
        weight = min(_ADAPTATION_RATE * (1 - self.fix_correlation), _MAX_ADAPTATION_STEP)
        next_factor = (
            1 - weight
        ) * self.variance_factor + weight * variance_factor * chi_square / 6
        return correction[:-6], ErrorState(
            complement @ self.covariance @ complement.T + gain @ noise @ gain.T,
            self.pose_jacobian,
            self.fix_error + correction[-6:],
            fix.correlation_distance_m,
            self.fix_count + 1,
            variance_factor=min(max(next_factor, _MIN_VARIANCE_FACTOR), 1.0),
        )
