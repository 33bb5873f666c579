"""Relative pose of two calibrated views, with model selection for stationary, rotation-only and
planar cases.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import poselib

from corr_ros.core.config import Config, declare_setting
from corr_ros.core.plugins import POSE_ESTIMATORS
from corr_ros.core.types import Failure, Matches, Motion, TwoViewPose
from corr_ros.estimation.consensus import (
    RansacConfig,
    compute_threshold_scale,
    count_distinct_inliers,
    create_inlier_test,
    draw_guided_sample,
    find_consensus_rejection_reason,
    run_ransac_with_pretest,
)
from corr_ros.estimation.homography import fit_homography
from corr_ros.estimation.least_squares import ModelFit, compute_upper_median, refine_model
from corr_ros.estimation.plane_poses import decompose_plane_homography, disambiguate_pose
from corr_ros.estimation.problems import HomographyProblem, RelativePoseProblem, RotationProblem
from corr_ros.estimation.rotation import RotationFit, fit_rotation
from corr_ros.geometry.arrays import Array, Bools, Floats
from corr_ros.geometry.poses import compute_rotation_angle_rad, make_pose

_MAX_RAY_TANGENT = 10.0  # tangent of 84 degrees from the axis
_DOMINANT_PLANE_FRACTION = 0.7  # of inliers on one plane, above which its second pose is tested
_PLANAR_SCENE_FRACTION = 0.95  # above which the scene is reported as planar
_STATIONARY_PX = 0.25
_NOISELESS_PX = 0.1
# A moving foreground is more than one passing object if it has this fraction of the inliers,
_MIN_FOREGROUND_FRACTION = 0.2
_MIN_FOREGROUND_STD = 0.2  # and this standard deviation in image widths.
_PATCH_PX = 12
_MODEL_SELECTION_MATCH_COUNT = 2500
_LIKELY_SCORE, _MIN_LIKELY_COUNT = 0.3, 50
_CONFIDENT_SCORE = 0.9  # inlier probabilities reach it; scores from descriptor ratios hardly do
_MIN_STABLE_INLIER_COUNT, _REPEATED_RANSAC_COUNT = 50, 2
_LOSS_SCALE = 1.5  # in standard deviations of the noise


class PoseConfig(Config):
    enabled: bool = declare_setting(True, "Estimate the relative pose.")
    method: Annotated[str, POSE_ESTIMATORS] = declare_setting("ransac", "Relative pose estimator.")
    threshold_px: float = declare_setting(1.0, "Maximum epipolar error of an inlier.", 0.01, 100)
    min_parallax_px: float = declare_setting(
        1.0,
        "Less parallax counts as a pure rotation; a rotating camera needs up to 1.5 more.",
        0.01,
        100,
    )
    max_uncertainty_deg: float = declare_setting(
        3.0, "A pose with a larger standard deviation is rejected.", 0.01, 180
    )


@dataclass(frozen=True)
class PoseEstimator:
    config: PoseConfig
    ransac: RansacConfig

    def __call__(self, matches: Matches, prior: Floats | None = None) -> TwoViewPose | Failure:
        """Estimate b_from_a.

        `prior`, a coarse (4, 4) b_from_a, only selects between a plane's two poses.
        """
        view_a, view_b = matches.view_a, matches.view_b
        if view_a.camera is None or view_b.camera is None:
            reason = view_b.camera_fault or view_a.camera_fault or "the camera has no calibration"
            return Failure(reason, view_b.stamp_ns)
        rays = [view_a.camera.undistort(matches.xy_a), view_b.camera.undistort(matches.xy_b)]
        points = np.array([*rays[0].T, *rays[1].T])
        usable = np.abs(points).max(axis=0) < _MAX_RAY_TANGENT
        if (count := np.count_nonzero(usable)) < self.ransac.min_inliers:
            count_message = f"only {count} usable matches; {self.ransac.min_inliers} needed"
            return Failure(matches.reason or count_message, view_b.stamp_ns)
        focal_px = np.mean(
            [
                v.camera.focal_px / compute_threshold_scale(v.size)
                for v in (view_a, view_b)
                if v.camera
            ]
        )
        are_all_usable = count == len(matches)
        problem = RelativePoseProblem(
            points if are_all_usable else points.compress(usable, 1), float(focal_px)
        )
        image_from_optical_a, image_from_optical_b = (
            make_pose(c.image_from_optical) for c in (view_a.camera, view_b.camera)
        )
        prior = None if prior is None else image_from_optical_b @ prior @ image_from_optical_a.T
        usable_matches = matches if are_all_usable else matches.select(usable)
        result = _PoseSolver(self.config, self.ransac, usable_matches, problem).solve_pose(prior)
        if isinstance(result, str):
            return Failure(result, view_b.stamp_ns)
        inliers = usable.copy()
        inliers[usable] = result.inliers
        return replace(
            result,
            b_from_a=image_from_optical_b.T @ result.b_from_a @ image_from_optical_a,
            inliers=inliers,
        )


class _PoseSolver:
    def __init__(
        self,
        config: PoseConfig,
        ransac: RansacConfig,
        matches: Matches,
        problem: RelativePoseProblem,
    ) -> None:
        self.config, self.ransac, self.all_points = config, ransac, problem.points
        # Model selection uses a subset of the matches; only the final fit uses all of them.
        subset_indices = np.arange(
            0, len(matches), (len(matches) - 1) // _MODEL_SELECTION_MATCH_COUNT + 1
        )
        self.matches = replace(matches, cues=None).select(subset_indices)
        self.problem = replace(problem, points=problem.points.take(subset_indices, axis=1))
        self.sample = draw_guided_sample(self.matches, ransac)
        self.threshold_px = config.threshold_px

    def solve_pose(self, prior: Floats | None) -> TwoViewPose | str:
        # Test for pure rotation first: five-point solvers stall on noiseless views with no
        # baseline.
        rotation_fit = fit_rotation(self._select_points(self.sample), self.problem.unit_px)
        if (
            rotation_fit.has_parallax_below(_NOISELESS_PX)
            and np.mean(rotation_fit.residuals_px < self.threshold_px) > 0.8
        ):
            return self._finalise_rotation(rotation_fit)
        options = self.ransac.build_poselib_options(max_epipolar_error=self.threshold_px)
        fit = run_ransac_with_pretest(self._run_ransac, self.sample, options, self.threshold_px)
        inlier_indices = self.sample[:0] if fit is None else self._select_sample_inliers(fit)
        if fit is None or len(inlier_indices) < 6:
            if rotation_fit.has_parallax_below(self.config.min_parallax_px):
                return self._finalise_rotation(rotation_fit)
            return f"no pose fits the {len(self.matches)} matches"
        noise_px = self._estimate_noise_px(fit)
        rotation_fit = fit_rotation(self._select_points(inlier_indices), self.problem.unit_px)
        has_foreground = self._has_moving_foreground(rotation_fit, inlier_indices)
        if rotation_fit.parallax_px < max(3 * noise_px, _NOISELESS_PX):
            if has_foreground:
                return "no pose: a far scene is static; either the camera or the foreground moves"
            if not rotation_fit.is_reliable:
                return (
                    "no pose: the matches cover too little to distinguish rotation from translation"
                )
            return self._finalise_rotation(rotation_fit, noise_px)
        plane_fraction, alternatives = self._find_plane_poses(inlier_indices, noise_px)
        if len(inlier_indices) < _MIN_STABLE_INLIER_COUNT:
            alternatives += self._repeat_ransac(options)
        selected = (
            disambiguate_pose(self.problem, [fit, *alternatives], noise_px, prior)
            if alternatives
            else fit
        )
        candidates = [fit, *alternatives] if selected is None else [selected]
        has_moved = has_foreground or any(
            rotation_fit.is_refuted_by(f.model, noise_px) for f in candidates
        )
        if rotation_fit.is_rotation_only(self.config.min_parallax_px) and not has_moved:
            return self._finalise_rotation(rotation_fit, noise_px)
        if selected is None:
            cause = "planar scene" if plane_fraction else "no pose"
            return f"{cause}: two different poses explain the matches equally well"
        motion = Motion.PLANAR if plane_fraction >= _PLANAR_SCENE_FRACTION else Motion.GENERAL
        return self._finalise_pose(selected, motion, rotation_fit.parallax_px)

    def _has_moving_foreground(self, rotation_fit: RotationFit, inlier_indices: Array) -> bool:
        """Return whether many matches, across the image, have far more parallax than
        the majority.
        """
        moving = inlier_indices[
            rotation_fit.residuals_px > 3 * max(self.threshold_px, rotation_fit.parallax_px)
        ]
        normalised_x = self.matches.xy_a[moving, 0] / self.matches.view_a.size[0]
        return bool(
            len(moving) > _MIN_FOREGROUND_FRACTION * len(inlier_indices)
            and normalised_x.std() > _MIN_FOREGROUND_STD
        )

    def _select_sample_inliers(self, fit: ModelFit) -> Array:
        return self.sample[
            self.problem.compute_errors_px(fit.model)[self.sample] < self.threshold_px
        ]

    def _select_points(self, indices: Array) -> Floats:
        return self.problem.points.take(indices, axis=1)

    def _run_ransac(self, indices: Array, options: dict[str, Any]) -> ModelFit | None:
        # Low-score matches can outvote the true pose with one that also fits repeated structure.
        # They still take part in the refinement and in the choice between a plane's two poses.
        scores = self.matches.scores[indices]
        likely = indices[scores > _LIKELY_SCORE]
        if len(likely) >= _MIN_LIKELY_COUNT and scores.max() > _CONFIDENT_SCORE:
            indices = likely
        points = self._select_points(indices) * self.problem.unit_px
        focal = [self.problem.unit_px, 0.0, 0.0]
        camera = {"model": "SIMPLE_PINHOLE", "width": 0, "height": 0, "params": focal}
        pose, info = poselib.estimate_relative_pose(
            points[:2].T, points[2:].T, camera, camera, options, {"max_iterations": 0}
        )
        length = np.linalg.norm(pose.t)
        if info["num_inliers"] < 6 or not length > 0:
            return None
        return self._refine_pose(make_pose(pose.R, pose.t / length))

    def _repeat_ransac(self, options: dict[str, Any]) -> list[ModelFit]:
        """Return the fits of other seeds: with few inliers, each may find another local optimum."""
        seeds = range(self.ransac.seed + 1, self.ransac.seed + 1 + _REPEATED_RANSAC_COUNT)
        fits = (self._run_ransac(self.sample, options | {"seed": seed}) for seed in seeds)
        return [fit for fit in fits if fit is not None]

    def _estimate_noise_px(self, fit: ModelFit) -> float:
        inlier_errors_px = fit.errors_px[fit.errors_px < 2 * self.threshold_px]
        return (
            max(1.48 * compute_upper_median(inlier_errors_px), 0.02)
            if len(inlier_errors_px)
            else self.threshold_px
        )

    def _check_cheirality(self, problem: RelativePoseProblem, pose: Floats) -> Bools:
        return problem.compute_parallax_px(pose) > -3 * self.threshold_px

    def _refine_pose(self, pose: Floats) -> ModelFit:
        """Refine `pose` with a wide loss, then with a loss scaled to the estimated noise."""
        active_mask = self._check_cheirality(self.problem, pose)
        fit = refine_model(self.problem, pose, self.threshold_px / 2, 6, active_mask)
        return refine_model(
            self.problem, fit.model, _LOSS_SCALE * self._estimate_noise_px(fit), 8, active_mask
        )

    def _find_plane_poses(self, indices: Array, noise_px: float) -> tuple[float, list[ModelFit]]:
        """Return the dominant plane's fraction of the matches `indices`, and its poses; (0, []) if
        it is small.
        """
        problem = HomographyProblem(self._select_points(indices), self.problem.unit_px)
        tolerance_px = max(2 * self.threshold_px, 5 * noise_px)
        options = self.ransac.build_poselib_options(min_iterations=5, max_iterations=25)
        plane = fit_homography(problem, np.arange(min(100, len(indices))), tolerance_px, options)
        if plane is None or np.mean(plane.errors_px < tolerance_px) < _DOMINANT_PLANE_FRACTION:
            return 0.0, []
        on_plane = self._select_points(indices[plane.errors_px < tolerance_px])
        poses = decompose_plane_homography(
            plane.model, RelativePoseProblem(on_plane, problem.unit_px)
        )
        plane_fraction = float(np.mean(plane.errors_px < max(6 * noise_px, self.threshold_px / 2)))
        return plane_fraction, [self._refine_pose(pose) for pose in poses]

    def _find_rejection_reason(
        self,
        problem: RelativePoseProblem | RotationProblem,
        model: Floats,
        inliers: Bools,
        limit_px: float,
    ) -> str:
        is_inlier_pair = create_inlier_test(problem, model, limit_px)
        minimal_sample_size = 5 if isinstance(problem, RelativePoseProblem) else 2
        return find_consensus_rejection_reason(
            self.matches, inliers, is_inlier_pair, minimal_sample_size, self.ransac
        )

    def _finalise_rotation(
        self, rotation_fit: RotationFit, noise_px: float = 0.0
    ) -> TwoViewPose | str:
        rotation, parallax_px = rotation_fit.rotation, rotation_fit.parallax_px
        problem = RotationProblem(self.problem.points, self.problem.unit_px)
        scale_px = max(parallax_px, 0.02)
        fit = refine_model(problem, rotation, scale_px, max_iterations=3)
        limit_px = max(2 * self.threshold_px, 2 * parallax_px)
        inliers = fit.errors_px < limit_px
        if rejection_reason := self._find_rejection_reason(problem, fit.model, inliers, limit_px):
            return f"no pose: {rejection_reason}"
        rotation_px = compute_rotation_angle_rad(fit.model) * problem.unit_px
        is_stationary = rotation_px < _STATIONARY_PX and parallax_px < max(
            _STATIONARY_PX, 3 * noise_px
        )
        motion = Motion.STILL if is_stationary else Motion.ROTATION
        if len(self.matches) < self.all_points.shape[1]:
            problem = replace(problem, points=self.all_points)
            fit = refine_model(problem, fit.model, scale_px, max_iterations=1)
            inliers = fit.errors_px < limit_px
        return self._build_result(make_pose(fit.model), fit, inliers, motion, parallax_px)

    def _finalise_pose(
        self, fit: ModelFit, motion: Motion, parallax_px: float
    ) -> TwoViewPose | str:
        inliers = self.problem.compute_errors_px(fit.model) < self.threshold_px
        if rejection_reason := self._find_rejection_reason(
            self.problem, fit.model, inliers, self.threshold_px
        ):
            return f"no pose: {rejection_reason}"
        # Matches whose patches overlap have correlated errors, and count as one.
        matches_per_patch = np.count_nonzero(inliers) / count_distinct_inliers(
            self.matches, inliers, _PATCH_PX
        )
        min_information = max(np.linalg.eigvalsh(fit.information)[0], 1e-12) / matches_per_patch
        uncertainty_deg = np.degrees(self._estimate_noise_px(fit) / np.sqrt(min_information))
        if uncertainty_deg > self.config.max_uncertainty_deg:
            return (
                f"no pose: the matches constrain it only to {min(uncertainty_deg, 180):.0f} degrees"
            )
        if len(self.matches) < self.all_points.shape[1]:
            problem = replace(self.problem, points=self.all_points)
            active_mask, scale_px = (
                self._check_cheirality(problem, fit.model),
                _LOSS_SCALE * self._estimate_noise_px(fit),
            )
            fit = refine_model(problem, fit.model, scale_px, 4, active_mask)
            inliers = problem.compute_errors_px(fit.model) < self.threshold_px
        return self._build_result(fit.model, fit, inliers, motion, parallax_px)

    def _build_result(
        self, b_from_a: Floats, fit: ModelFit, inliers: Bools, motion: Motion, parallax_px: float
    ) -> TwoViewPose:
        view_a, view_b = self.matches.view_a, self.matches.view_b
        threshold_scale = compute_threshold_scale(view_b.size)
        error_px = float(np.sqrt(np.mean(fit.errors_px[inliers] ** 2))) * threshold_scale
        return TwoViewPose(
            view_a, view_b, b_from_a, inliers, motion, error_px, parallax_px * threshold_scale
        )
