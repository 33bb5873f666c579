"""Gating of map fixes by a primary track, and an alternative hypothesis that can replace it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from corr_ros.geometry.arrays import Floats
from corr_ros.localisation.ground_model import GroundModel
from corr_ros.localisation.pinhole import PinholeCamera
from corr_ros.localisation.pose_filter import (
    FrameMotion,
    PoseWithCovariance,
    compute_slope_covariance,
    compute_squared_mahalanobis_distance,
    fuse_poses,
    propagate_pose,
)
from corr_ros.localisation.verification import MapFix

_CHI_SQUARE_GATE = 30.0  # chi-square of six degrees of freedom
_MIN_REPLACEMENT_FIX_COUNT = 3
_DECORRELATION_DISTANCE = 0.6  # of the view's longer side; fixes farther apart are independent
_MAX_RADIUS_PER_HEIGHT = 0.5  # a less certain track is less informative than a search
_SLOPE_DECAY = 0.8  # per fix; one view of smooth ground does not imply level terrain
_POSITION_VARIANCE_PER_RELIEF = np.diag([0.1, 0.1, 1.0])


@dataclass(frozen=True, slots=True, eq=False)
class PoseTrack:
    pose_estimate: PoseWithCovariance
    last_fix_xy_m: Floats  # (2,)
    fix_count: int = 1
    has_wide_baseline_motion: bool = False  # since the last fix; the track then cannot reject a fix
    slope_std_rad: float = 0.0  # of the ground, relative to the ground model
    was_contradicted: bool = False  # the last fix passed the gate only as a change of slope
    independent_area_count: float = 0.0  # covered by the fixes after the first

    @classmethod
    def from_fix(cls, fix: MapFix) -> "PoseTrack":
        return cls(
            fix.pose_estimate, fix.pose_estimate.pose[:2, 3], slope_std_rad=fix.slope_std_rad
        )

    def propagate_pose(
        self, pinhole: PinholeCamera, motion: FrameMotion, ground: GroundModel
    ) -> "PoseTrack | None":
        pose_estimate = propagate_pose(pinhole, self.pose_estimate, motion, ground)
        if (
            pose_estimate is None
            or pose_estimate.radius_m > _MAX_RADIUS_PER_HEIGHT * pose_estimate.height_m
        ):
            return None
        return replace(
            self,
            pose_estimate=pose_estimate,
            has_wide_baseline_motion=self.has_wide_baseline_motion or motion.is_wide_baseline,
        )

    def fuse_fix(self, pinhole: PinholeCamera, fix: MapFix) -> "PoseTrack | None":
        """Return the track updated with `fix`; None if `fix` fails the chi-square gate."""
        prior, measured, xy_m = self.pose_estimate, fix.pose_estimate, fix.pose_estimate.pose[:2, 3]
        slope_std_rad = max(fix.slope_std_rad, _SLOPE_DECAY * self.slope_std_rad)
        view_width_m = measured.height_m * pinhole.width_per_height
        is_contradicted = compute_squared_mahalanobis_distance(prior, measured) > _CHI_SQUARE_GATE
        if is_contradicted:
            # The ground may have another slope here. One such fix may also be an outlier, so only
            # a second one in succession moves the track.
            noise = compute_slope_covariance(measured, slope_std_rad)
            noise[:3, :3] += (slope_std_rad * view_width_m) ** 2 * _POSITION_VARIANCE_PER_RELIEF
            if self.was_contradicted:
                prior = replace(prior, covariance=prior.covariance + noise)
            else:
                measured = replace(measured, covariance=measured.covariance + noise)
            if compute_squared_mahalanobis_distance(prior, measured) > _CHI_SQUARE_GATE:
                return None
        travel_m = math.dist(self.last_fix_xy_m, xy_m)
        new_area_fraction = min(travel_m / (_DECORRELATION_DISTANCE * view_width_m), 1.0)
        return PoseTrack(
            fuse_poses(prior, measured, new_area_fraction),
            xy_m,
            self.fix_count + 1,
            slope_std_rad=slope_std_rad,
            was_contradicted=is_contradicted,
            independent_area_count=self.independent_area_count + new_area_fraction,
        )


@dataclass(frozen=True, slots=True, eq=False)
class PoseHypotheses:
    primary: PoseTrack | None = None
    alternative: PoseTrack | None = None  # built from the fixes that the primary track rejected

    @property
    def is_empty(self) -> bool:
        return self.primary is None and self.alternative is None

    @property
    def is_ambiguous(self) -> bool:
        return self.alternative is not None and self.alternative.fix_count > 1

    def propagate_poses(
        self, pinhole: PinholeCamera, motion: FrameMotion, ground: GroundModel
    ) -> "PoseHypotheses":
        return PoseHypotheses(
            *(
                track and track.propagate_pose(pinhole, motion, ground)
                for track in (self.primary, self.alternative)
            )
        )

    def apply_fix(self, pinhole: PinholeCamera, fix: MapFix, is_expected: bool) -> "PoseHypotheses":
        """Return the hypotheses after `fix`, which was accepted if no alternative remains.

        `is_expected` means that `fix` lies in the predicted search region.
        """
        if self.primary and (primary := self.primary.fuse_fix(pinhole, fix)):
            return PoseHypotheses(primary)
        if is_expected and (self.primary is None or self.primary.has_wide_baseline_motion):
            return PoseHypotheses(PoseTrack.from_fix(fix))
        alternative = (
            self.alternative and self.alternative.fuse_fix(pinhole, fix)
        ) or PoseTrack.from_fix(fix)
        return (
            PoseHypotheses(alternative)
            if alternative.fix_count >= _MIN_REPLACEMENT_FIX_COUNT
            else PoseHypotheses(self.primary, alternative)
        )
