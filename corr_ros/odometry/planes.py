"""Monocular initialisation over a plane, whose homography allows two poses.

Both solutions fit one pair of views, but only the true plane normal is the same for every pair.
The likelihood of each normal is therefore accumulated over all views of one reference keyframe.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from corr_ros.core.types import Failure, Matches, TwoViewPose
from corr_ros.estimation.consensus import count_distinct_inliers
from corr_ros.frontend.corners import detect_new_corners
from corr_ros.geometry.arrays import Bools, Floats
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.matching.patch_alignment import align_patches
from corr_ros.matching.stacked_pyramid import StackedPyramid
from corr_ros.odometry.local_map import LocalMap

MIN_PLANE_INLIER_FRACTION = 0.8  # of aligned patches, for a scene to count as planar
_MIN_MATCH_FRACTION = 0.55  # the same, of a two-view pose's inliers
_MAX_ERROR_RATIO = 5.0  # of a homography's residual to a pose's; 2 for pure noise
_INLIER_THRESHOLD_PX = 2.0
_SEARCH_LEVEL = 2
_MIN_CORRELATION, _MAX_POSITION_STD_PX = 0.8, 2.0
_MIN_INLIER_COUNT = 12
_PATCH_SIZE_PX = 40  # matches within one patch share their errors, such as those of relief
_NORMAL_COUNT = 20_000  # on the hemisphere: a spacing of 1 degree
_NORMAL_QUANTISATION_RAD = 0.006
_HOMOGRAPHY_STD = 0.002  # of a homography's entries, from calibration errors
_READOUT_STD_S = 0.015  # per unit of ray y: a rolling shutter shears a rotating camera's image
_MAX_INDEPENDENT_VIEW_COUNT = 4  # all views share the errors of the reference keyframe
_MIN_BASELINE_CHANGE = 0.01  # between accumulated views, relative to the plane's distance
_CONFIDENCE_RADIUS_RAD = np.radians(25)
_MIN_CONFIDENCE = 0.99  # posterior probability within that radius of the mode


class PlaneFit(NamedTuple):
    b_from_a: Floats  # (3, 3) homography of rays, with a middle singular value of 1
    rays_a: Floats  # (N, 3) of the inliers, with z = 1
    inliers: Bools  # (M,), one per match
    error_px: float  # root-mean-square residual of the inliers
    noise_std: float  # per ray coordinate, scaled up for matches that share a patch

    @property
    def metric_tensor(self) -> Floats:
        """H.T @ H, which is independent of the camera's rotation."""
        return np.asarray(self.b_from_a.T @ self.b_from_a)

    @property
    def relative_baseline(self) -> float:
        """The length of the translation, relative to the plane's distance."""
        return float(np.ptp(np.linalg.svd(self.b_from_a, compute_uv=False)))


class PlaneSolution(NamedTuple):
    """Lengths are relative to the plane's distance from camera a."""

    b_from_a: Floats  # (4, 4)
    normal: Floats  # (3,) in a, pointing away from the camera
    median_inverse_depth: float  # of the inliers in a

    def scale_to_inverse_depth(self, inverse_depth: float) -> tuple[Floats, Floats]:
        """Return a_from_b and the plane in b, whose product with a ray is its inverse depth."""
        scale, a_from_b = self.median_inverse_depth / inverse_depth, invert_pose(self.b_from_a)
        plane_in_b = self.normal @ a_from_b[:3, :3] / (1 - self.normal @ a_from_b[:3, 3])
        a_from_b[:3, 3] *= scale
        return a_from_b, plane_in_b / scale


def fit_plane(matches: Matches) -> PlaneFit | None:
    """Return the homography with the most inliers, or None if it has too few."""
    camera = matches.view_a.camera
    assert camera is not None
    rays = np.hstack([camera.undistort(matches.xy_a), camera.undistort(matches.xy_b)])
    is_valid = np.isfinite(rays).all(axis=1)
    if np.count_nonzero(is_valid) < _MIN_INLIER_COUNT:
        return None
    a, b = rays[:, :2].copy(), rays[:, 2:].copy()
    threshold = _INLIER_THRESHOLD_PX / camera.focal_px
    homography, _ = cv2.findHomography(
        a[is_valid], b[is_valid], cv2.RANSAC, threshold, maxIters=100
    )
    if homography is None:
        return None
    errors = np.linalg.norm(cv2.perspectiveTransform(a[None], homography)[0] - b, axis=1)
    inliers = errors < threshold
    if np.count_nonzero(inliers) < _MIN_INLIER_COUNT:
        return None
    patch_count = count_distinct_inliers(matches, inliers, _PATCH_SIZE_PX)
    noise_std = float(np.sqrt(np.square(errors[inliers]).sum() / (2 * patch_count)))
    normalised = np.asarray(homography / np.linalg.svd(homography, compute_uv=False)[1], np.float64)
    rays_a = np.column_stack([a[inliers], np.ones(np.count_nonzero(inliers))])
    error_px = float(np.sqrt(np.square(errors[inliers]).mean())) * camera.focal_px
    return PlaneFit(normalised, rays_a, inliers, error_px, noise_std)


def track_dominant_plane(
    local_map: LocalMap,
    slot: int,
    pyramid: StackedPyramid,
    matches: Matches,
    pose: TwoViewPose | Failure,
) -> PlaneFit | None:
    """Return the homography from keyframe `slot` to `pyramid`, or None if the scene has relief.

    `matches` cluster on a few objects, so they only initialise the alignment of the keyframe's
    corners, which sample the image evenly. `pose` is their two-view pose.
    """
    view, plane, pyramids = (
        matches.view_a,
        fit_plane(matches),
        (local_map.get_pyramid(slot), pyramid),
    )
    if plane is None:
        return None
    if not isinstance(pose, Failure) and (
        plane.inliers[pose.inliers].mean() < _MIN_MATCH_FRACTION
        or plane.error_px > _MAX_ERROR_RATIO * pose.error_px
    ):
        return None
    corners = detect_new_corners(pyramids[0], local_map.cell_px)
    corners = corners[~local_map.mask.contains(corners)]
    if not len(corners):
        return None
    assert view.camera is not None
    rays = view.camera.undistort(np.vstack([corners + step for step in ((0, 0), (1, 0), (0, 1))]))
    mapped = view.camera.distort(cv2.perspectiveTransform(rays[None], plane.b_from_a)[0])
    xy_b, right, below = np.nan_to_num(mapped, nan=-1e3).astype(np.float32).reshape(3, -1, 2)
    affines, xy_a = np.stack([right - xy_b, below - xy_b], axis=2), corners.astype(np.float32)
    levels = np.full(len(corners), _SEARCH_LEVEL, np.int32)
    aligned = align_patches(*pyramids, xy_a, xy_b, affines, levels, _MIN_CORRELATION)
    is_aligned = aligned[:, 2] < _MAX_POSITION_STD_PX
    plane = fit_plane(Matches.from_points(view, view, xy_a[is_aligned], aligned[is_aligned, :2]))
    is_dominant = plane is not None and plane.inliers.mean() >= MIN_PLANE_INLIER_FRACTION
    return plane if is_dominant else None


class PlaneNormalEstimator:
    """A histogram filter over the plane's normal in one reference keyframe."""

    def __init__(self) -> None:
        self._keyframe: object = None
        self._cost_sum: Floats | float = 0.0
        self._view_count = 0
        self._last_metric = np.eye(3)

    def estimate_pose(
        self, keyframe: object, plane: PlaneFit, rate_rad_s: Floats
    ) -> PlaneSolution | None:
        """Add a view of `keyframe`, taken at the angular velocity `rate_rad_s`.

        Return the solution of its homography once the normal is unambiguous.
        """
        if keyframe is not self._keyframe:
            self._keyframe, self._cost_sum, self._view_count = keyframe, 0.0, 0
            self._last_metric = np.eye(3)
        if np.linalg.norm(plane.metric_tensor - self._last_metric, 2) < _MIN_BASELINE_CHANGE:
            return None
        self._cost_sum = self._cost_sum + _compute_normal_costs(plane, rate_rad_s)
        self._view_count, self._last_metric = self._view_count + 1, plane.metric_tensor
        normals, _ = _build_normal_grid()
        costs = self._cost_sum / self._view_count
        hull_indices = cv2.convexHull(plane.rays_a[:, :2].astype(np.float32), returnPoints=False)
        hull_rays = plane.rays_a[hull_indices.ravel().astype(np.intp)]
        is_visible = (normals @ hull_rays.T).min(axis=1) > 0
        costs = np.where(is_visible, costs, np.inf)
        mode = int(costs.argmin())
        # The minimum's expected value is 2. Over enough views, it rescales the noise model.
        view_count = min(self._view_count, _MAX_INDEPENDENT_VIEW_COUNT)
        weight = view_count / max(costs[mode] / 2, 1 / view_count)
        posterior = np.exp(-0.5 * weight * (costs - costs[mode]))
        is_near_mode = normals @ normals[mode] > np.cos(_CONFIDENCE_RADIUS_RAD)
        if posterior[is_near_mode].sum() < _MIN_CONFIDENCE * posterior.sum():
            return None
        _, rotations, translations, solutions = cv2.decomposeHomographyMat(
            plane.b_from_a, np.eye(3)
        )
        cosines = np.reshape(solutions, (-1, 3)) @ normals[mode]
        index = int(cosines.argmax())
        if not cosines[index] > np.cos(_CONFIDENCE_RADIUS_RAD):
            return None
        normal = np.asarray(solutions[index], np.float64).ravel()
        b_from_a = make_pose(rotations[index], translations[index])
        return PlaneSolution(b_from_a, normal, float(np.median(plane.rays_a @ normal)))


@cache
def _build_normal_grid() -> tuple[Floats, Floats]:
    """Return (N, 3) normals on a Fibonacci lattice, and (2, N, 9) strain operators.

    A homography H preserves angles within its plane. For a basis (u, v) of that plane and
    G = H.T @ H, the strains (uGu - vGv) / 2 and uGv are zero. Both are linear in G.
    """
    indices = np.arange(_NORMAL_COUNT)
    z, azimuths = (indices + 0.5) / _NORMAL_COUNT, indices * np.pi * (3 - np.sqrt(5))
    x, y, radii = np.cos(azimuths), np.sin(azimuths), np.sqrt(1 - z * z)
    normals, u = np.column_stack([radii * x, radii * y, z]), np.column_stack([-y, x, 0 * z])
    v = np.cross(normals, u)
    uu, vv, uv = (np.einsum("ni,nj->nij", p, q) for p, q in ((u, u), (v, v), (u, v)))
    return normals, np.reshape([uu - vv, uv + uv.swapaxes(1, 2)], (2, -1, 9)) / 2


def _compute_normal_costs(plane: PlaneFit, rate_rad_s: Floats) -> Floats:
    """Return (N,) squared Mahalanobis norms of the strains under each normal of the grid."""
    # The error of H is H @ D, with D[2, 2] = 0. It changes the strains through 2 G @ D.
    metric, rays, zeros = plane.metric_tensor, plane.rays_a, np.zeros_like(plane.rays_a)
    jacobian = np.block(
        [[rays, zeros, -rays[:, :1] * rays[:, :2]], [zeros, rays, -rays[:, 1:2] * rays[:, :2]]]
    )
    covariance = plane.noise_std**2 * np.linalg.pinv(jacobian.T @ jacobian)
    tilt, pan, roll = np.square(_READOUT_STD_S * rate_rad_s)
    covariance += np.diag(_HOMOGRAPHY_STD**2 + np.array([0, pan, 0, 0, tilt, 0, roll, roll]))
    metric_jacobian = 2 * np.kron(metric, np.eye(3))[:, :8]
    _, operators = _build_normal_grid()
    first, second = operators @ metric.ravel()
    weighted = operators @ (metric_jacobian @ covariance @ metric_jacobian.T)
    (a, b), (_, c) = np.einsum("ink,jnk->ijn", weighted, operators)
    quantisation_variance = (_NORMAL_QUANTISATION_RAD * np.linalg.norm(metric - np.eye(3), 2)) ** 2
    a, c = a + quantisation_variance, c + quantisation_variance
    return np.asarray((c * first**2 - 2 * b * first * second + a * second**2) / (a * c - b * b))
