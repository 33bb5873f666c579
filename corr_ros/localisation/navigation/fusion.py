"""One position from map fixes and dead reckoning, by odometry or by an IMU.

Each source has its own filter, because odometry may already contain the IMU. A source may be
anyone's, so it is used only after it has agreed with several fixes.
"""

import math
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.localisation.navigation.config import NavigationConfig
from corr_ros.localisation.navigation.error_state import PoseMeasurement
from corr_ros.localisation.navigation.imu_filter import ImuFilter, ImuSource
from corr_ros.localisation.navigation.odometry_filter import OdometryFilter, OdometrySource
from corr_ros.localisation.pose_filter import PoseWithCovariance
from corr_ros.localisation.verification import LocalisationQuery

_CORRELATION_DISTANCE = 0.8  # of the view's longer side
_CHI_SQUARE_GATE = 16.3  # of a position: three degrees of freedom, at 99.9%
_SWITCH_VARIANCE_RATIO = 2.0  # hysteresis of the choice of source
_MAX_STD_M, _MAX_STD_PER_TRACKED_STD = 1000.0, 3.0

Filter = TypeVar("Filter", OdometryFilter, ImuFilter)


class MotionSource(Protocol[Filter]):
    """Both methods return None if the source has no data for `stamp_ns`."""

    name: str
    min_fix_count: int

    def start_filter(
        self, stamp_ns: int, base_from_camera: Floats, map_from_camera: Floats
    ) -> Filter | None: ...

    def propagate_filter(
        self, state: Filter, stamp_ns: int, base_from_camera: Floats
    ) -> Filter | None: ...


class FusedState(NamedTuple):
    pose_estimate: PoseWithCovariance
    velocity_m_s: Floats  # (3,) in the map's axes
    velocity_std_m_s: float


class _FilterMonitor(Generic[Filter]):
    """The filter stays at the frame of the last map search, so a late fix updates it there."""

    def __init__(self, source: MotionSource[Filter]) -> None:
        self._source: MotionSource[Filter] = source
        self._filter: Filter | None = None
        self.has_rejected_fix, self.warning = False, ""

    def predict_state(self, stamp_ns: int, base_from_camera: Floats) -> Filter | None:
        if self._filter is None or not self._is_verified(self._filter):
            return None
        return self._source.propagate_filter(self._filter, stamp_ns, base_from_camera)

    def update_filter(
        self, stamp_ns: int, base_from_camera: Floats, fix: PoseMeasurement | None
    ) -> bool:
        """Return whether `fix` contradicted the filter and restarted it.

        A verified filter takes one such fix for an outlier, and is restarted by the second.
        """
        prior = None
        if self._filter is not None:
            prior = self._source.propagate_filter(self._filter, stamp_ns, base_from_camera)
            self._filter = prior or self._filter
        if fix is None:
            return False
        had_rejected_fix, self.has_rejected_fix = self.has_rejected_fix, False
        if prior and (posterior := prior.fuse_fix(fix)):
            self._filter = posterior
            self.warning = "" if self._is_verified(posterior) else self.warning
        elif prior and self._is_verified(prior) and not had_rejected_fix:
            self.has_rejected_fix = True
        elif start := self._source.start_filter(stamp_ns, base_from_camera, fix.estimate.pose):
            self._filter = start.fuse_fix(fix)
            if prior:
                self.warning = f"the {self._source.name} contradicts the map fixes; it is ignored"
                return True
        return False

    def _is_verified(self, state: Filter) -> bool:
        return state.error.fix_count >= self._source.min_fix_count


class NavigationFusion:
    def __init__(self, config: NavigationConfig) -> None:
        self.odometry, self.imu = OdometrySource(config), ImuSource(config)
        self._monitors: list[_FilterMonitor[Any]] = [
            _FilterMonitor(self.odometry),
            _FilterMonitor(self.imu),
        ]
        self._selected_index = 0
        self._disagreement_m: Floats = np.zeros(3)  # with the images; the largest since a fix

    @property
    def has_disagreement(self) -> bool:
        return bool(self._disagreement_m.any())

    def list_warnings(self) -> list[str]:
        distance_m = np.linalg.norm(self._disagreement_m)
        warnings = [
            *(monitor.warning for monitor in self._monitors),
            self.imu.error_message and f"the IMU is not used: {self.imu.error_message}",
            f"dead reckoning and the images differ by {distance_m:.1f} m" if distance_m else "",
        ]
        return list(filter(None, warnings))

    def predict_state(
        self, query: LocalisationQuery, stamp_ns: int, tracked: PoseWithCovariance | None
    ) -> FusedState | None:
        """Return the most accurate verified source's state at `stamp_ns`, if there is one.

        Return None if the pose that the images have `tracked` is far more accurate. If it
        disagrees, the covariance covers both until the next fix. Either may be wrong: images drift
        too, as when a shore leaves the view.
        """
        states = [m.predict_state(stamp_ns, _get_mounting(query)) for m in self._monitors]
        variances_m2 = [s.error.pose_covariance[:2, :2].trace() if s else np.inf for s in states]
        variances_m2[self._selected_index] /= _SWITCH_VARIANCE_RATIO
        self._selected_index = int(np.argmin(variances_m2))
        if (state := states[self._selected_index]) is None:
            return None
        pose, covariance = state.map_from_camera, state.error.pose_covariance
        max_std_m = _MAX_STD_M
        if tracked is not None:
            max_std_m = _MAX_STD_PER_TRACKED_STD * math.sqrt(tracked.covariance[:2, :2].trace())
        if not covariance[:2, :2].trace() < max_std_m**2:
            return None
        if tracked is not None:
            self._record_disagreement(state, tracked)
        covariance[:3, :3] += np.outer(self._disagreement_m, self._disagreement_m)
        pose_estimate = PoseWithCovariance(pose, covariance)
        return FusedState(pose_estimate, state.velocity_m_s, state.velocity_std_m_s)

    def is_fix_predicted(
        self, query: LocalisationQuery, stamp_ns: int, fix: PoseWithCovariance
    ) -> bool:
        state = self._predict_selected_state(query, stamp_ns)
        return bool(state and state.fuse_fix(_build_measurement(query, fix)))

    def record_unconfirmed_fix(
        self, query: LocalisationQuery, stamp_ns: int, fix: PoseWithCovariance
    ) -> None:
        """Widen the covariance to cover `fix`, until a fix is fused."""
        if state := self._predict_selected_state(query, stamp_ns):
            self._record_disagreement(state, fix)

    def update_filters(
        self, query: LocalisationQuery, stamp_ns: int, fix: PoseWithCovariance | None
    ) -> bool:
        """Move the filters to the frame of a finished map search, and fuse its accepted `fix`.

        Return whether `fix` contradicted the selected source's filter and restarted it.
        """
        measurement = None if fix is None else _build_measurement(query, fix)
        restarts = [
            m.update_filter(stamp_ns, _get_mounting(query), measurement) for m in self._monitors
        ]
        if fix and not self._monitors[self._selected_index].has_rejected_fix:
            self._disagreement_m = np.zeros(3)
        return restarts[self._selected_index]

    def _predict_selected_state(
        self, query: LocalisationQuery, stamp_ns: int
    ) -> OdometryFilter | ImuFilter | None:
        return self._monitors[self._selected_index].predict_state(stamp_ns, _get_mounting(query))

    def _record_disagreement(
        self, state: OdometryFilter | ImuFilter, estimate: PoseWithCovariance
    ) -> None:
        error_m = (state.map_from_camera - estimate.pose)[:3, 3]
        covariance = (state.error.pose_covariance + estimate.covariance)[:3, :3]
        is_largest = error_m @ error_m > self._disagreement_m @ self._disagreement_m
        if is_largest and error_m @ np.linalg.solve(covariance, error_m) > _CHI_SQUARE_GATE:
            self._disagreement_m = error_m


def _build_measurement(query: LocalisationQuery, fix: PoseWithCovariance) -> PoseMeasurement:
    view_width_m = fix.height_m * query.pinhole.width_per_height
    return PoseMeasurement(fix, _CORRELATION_DISTANCE * view_width_m)


def _get_mounting(query: LocalisationQuery) -> Floats:
    assert query.auxiliary.base_from_camera is not None  # the localiser supplies a default
    return query.auxiliary.base_from_camera
