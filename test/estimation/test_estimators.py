"""Estimators on synthetic points with known geometry."""

import numpy as np
import pytest

import corr_ros
from corr_ros import Camera, Failure, Matches, Motion, View
from corr_ros.estimation import residuals
from corr_ros.geometry.poses import convert_vector_to_rotation, make_pose
from corr_ros.geometry.warps import apply_homography
from corr_ros.metrics.homography import compute_corner_error_px
from corr_ros.metrics.pose import compute_pose_error_deg, compute_rotation_error_deg
from corr_ros.pipelines.build import build_estimator, build_ransac_homography
from corr_ros.pipelines.config import PipelineConfig

SIZE = (640, 480)
K = np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])
PINHOLE = Camera(K)
ROTATION = convert_vector_to_rotation([0.03, -0.08, 0.05])


def simulate_matches(
    b_from_a, seed=0, count=600, outlier_fraction=0.3, noise_px=0.2, plane=None, camera=PINHOLE
):
    """`plane` is n with n . x = 1; without it, depths are random."""
    rng = np.random.default_rng(seed)
    xy_a = rng.uniform(20, np.subtract(SIZE, 20), (count, 2))
    rays = np.c_[camera.undistort(xy_a), np.ones(count)]
    depth = rng.uniform(3, 9, count) if plane is None else 1 / (rays @ plane)
    moved = rays * depth[:, None] @ b_from_a[:3, :3].T + b_from_a[:3, 3]
    xy_b = camera.distort(moved[:, :2] / moved[:, 2:]) + rng.normal(0, noise_px, (count, 2))
    outlier_count = int(outlier_fraction * count)
    xy_b[:outlier_count] = rng.uniform(0, SIZE, (outlier_count, 2))
    view = View(SIZE, 7, camera=camera)
    return Matches.from_points(view, view, xy_a, xy_b)


@pytest.mark.parametrize("seed", range(12))
def test_general_motion(seed):
    rng = np.random.default_rng(seed)
    direction = rng.normal(size=3)
    ground_truth = make_pose(ROTATION, 0.6 * direction / np.linalg.norm(direction))
    pose = corr_ros.relative_pose(
        simulate_matches(ground_truth, seed, outlier_fraction=0.05 * seed)
    )
    assert pose.motion is Motion.GENERAL
    assert compute_pose_error_deg(pose.b_from_a, ground_truth) < 0.5
    assert np.linalg.norm(pose.b_from_a[:3, 3]) == pytest.approx(1)
    assert pose.inliers[30 * seed :].mean() > 0.98
    assert pose.inliers[: 30 * seed].sum() < 10


@pytest.mark.parametrize(
    "camera",
    [
        Camera(K, [-0.28, 0.07, 2e-4, 2e-5]),
        Camera(K, [0.5, -2.7, 4e-4, -2e-4, 1.6, 0.38, -2.5, 1.5], "rational_polynomial"),
        Camera(K * [[0.6, 1, 1], [1, 0.6, 1], [1, 1, 1]], [-0.04, 0.01, 0, 0], "equidistant"),
    ],
)
def test_distorted_lenses(camera):
    ground_truth = make_pose(ROTATION, [0.5, 0.1, 0.2])
    pose = corr_ros.relative_pose(simulate_matches(ground_truth, camera=camera))
    assert compute_pose_error_deg(pose.b_from_a, ground_truth) < 0.3


def test_a_rectified_camera_reports_pose_in_its_optical_frame():
    image_from_optical = make_pose(convert_vector_to_rotation([0.02, 0.1, -0.05]))
    ground_truth = make_pose(ROTATION, [0.5, 0.1, 0.2])
    matches = simulate_matches(
        image_from_optical @ ground_truth @ image_from_optical.T,
        camera=Camera(K, image_from_optical=image_from_optical[:3, :3]),
    )
    assert compute_pose_error_deg(corr_ros.relative_pose(matches).b_from_a, ground_truth) < 0.3


@pytest.mark.parametrize("outlier_fraction", [0, 0.3, 0.65])
@pytest.mark.parametrize("noise_px", [0, 0.2, 0.7])
@pytest.mark.parametrize(
    "rotation, motion", [(ROTATION, Motion.ROTATION), (np.eye(3), Motion.STILL)]
)
def test_no_translation_is_recognised(rotation, motion, noise_px, outlier_fraction):
    for seed in range(3):
        matches = simulate_matches(
            make_pose(rotation), seed, outlier_fraction=outlier_fraction, noise_px=noise_px
        )
        pose = corr_ros.relative_pose(matches)
        assert pose.motion is motion
        assert not pose.b_from_a[:3, 3].any()
        assert compute_rotation_error_deg(pose.b_from_a, rotation) < 0.04


@pytest.mark.parametrize("translation", [[0, 0, 0], [0.5, 0.1, 0.2]])
def test_every_match_of_a_large_set_is_classified(translation):
    ground_truth = make_pose(ROTATION, translation)
    pose = corr_ros.relative_pose(simulate_matches(ground_truth, count=20_000))
    assert compute_rotation_error_deg(pose.b_from_a, ground_truth) < 0.01
    assert pose.inliers[6000:].mean() > 0.99
    assert pose.inliers[:6000].mean() < 0.01


def test_few_inliers_are_found_although_one_ransac_run_often_misses_them():
    ground_truth = make_pose(ROTATION, [0.5, 0.1, 0.2])
    poses = [
        corr_ros.relative_pose(simulate_matches(ground_truth, seed, 110, 0.8)) for seed in range(12)
    ]
    errors_deg = [compute_pose_error_deg(pose.b_from_a, ground_truth) for pose in poses if pose]
    assert len(errors_deg) >= 10, errors_deg
    assert max(errors_deg) < 20


def test_a_moving_object_does_not_affect_a_stationary_camera():
    stationary = simulate_matches(np.eye(4), outlier_fraction=0)
    xy_b = stationary.xy_b + (stationary.xy_a[:, :1] < 220) * [9, 1]
    pose = corr_ros.relative_pose(
        Matches.from_points(stationary.view_a, stationary.view_b, stationary.xy_a, xy_b)
    )
    assert pose.motion is Motion.STILL


@pytest.mark.parametrize("shift_px", [8, 15, 25])
def test_translation_along_a_plane_is_not_a_rotation(shift_px):
    ground_truth = make_pose(np.eye(3), [shift_px / 100, 0, 0])
    pose = corr_ros.relative_pose(simulate_matches(ground_truth, plane=[0, 0, 0.2], noise_px=0.05))
    assert pose.motion is Motion.PLANAR
    assert compute_rotation_error_deg(pose.b_from_a, ground_truth) < 0.05


def test_a_distant_majority_does_not_mask_camera_translation():
    far = simulate_matches(np.eye(4), 1, outlier_fraction=0)
    near = simulate_matches(make_pose(np.eye(3), [0.2, 0, 0]), count=350, outlier_fraction=0)
    points = np.vstack([far.xy_a, near.xy_a]), np.vstack([far.xy_b, near.xy_b])
    pose = corr_ros.relative_pose(Matches.from_points(far.view_a, far.view_b, *points))
    assert "far scene" in pose.reason


@pytest.mark.parametrize("scene_count", [150, 0], ids=["moving scene", "unrelated images"])
def test_a_burnt_in_caption_is_rejected_as_an_overlay(scene_count):
    scene = simulate_matches(make_pose(ROTATION), count=150, outlier_fraction=0).select(
        np.arange(scene_count)
    )
    text = np.random.default_rng(0).uniform([20, 20], [400, 45], (1500, 2))
    points = np.vstack([scene.xy_a, text]), np.vstack([scene.xy_b, text])
    matches = Matches.from_points(scene.view_a, scene.view_b, *points)
    for estimate in build_estimator(PipelineConfig())(matches):
        assert "overlay" in estimate.reason


def test_a_plane_with_one_possible_pose():
    ground_truth = make_pose(ROTATION, [0.6, 0.1, 0])
    pose = corr_ros.relative_pose(simulate_matches(ground_truth, plane=[0, 0, 0.2]))
    assert pose.motion is Motion.PLANAR
    assert compute_pose_error_deg(pose.b_from_a, ground_truth) < 1


def test_a_plane_with_two_poses_needs_a_prior():
    ground_truth = make_pose(ROTATION, [0.35, 0, -0.6])
    matches = simulate_matches(ground_truth, plane=[0.06, 0.05, 0.2])
    assert "planar" in corr_ros.relative_pose(matches).reason
    pose = corr_ros.relative_pose(matches, prior=make_pose(np.eye(3), [0.4, 0.1, -0.6]))
    assert pose.motion is Motion.PLANAR
    assert compute_pose_error_deg(pose.b_from_a, ground_truth) < 1


def test_planar_scenes_never_yield_a_wrong_pose():
    success_count = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        ground_truth = make_pose(ROTATION, rng.normal(0, 0.4, 3))
        plane = np.r_[rng.normal(0, 0.06, 2), 0.2]
        pose = corr_ros.relative_pose(simulate_matches(ground_truth, seed, plane=plane))
        if pose:
            success_count += 1
            assert pose.motion is Motion.PLANAR
            assert compute_pose_error_deg(pose.b_from_a, ground_truth) < 10
    assert success_count > 15


@pytest.mark.parametrize("count", [0, 4, 11, 30, 300, 5000])
def test_random_matches_are_rejected(count):
    estimates = build_estimator(PipelineConfig())(
        simulate_matches(np.eye(4), count=count, outlier_fraction=1)
    )
    for estimate in estimates:
        assert isinstance(estimate, Failure)
        assert estimate.reason
        assert estimate.stamp_ns == 7


def test_collinear_or_coincident_matches_are_rejected():
    view, along = View(SIZE, camera=PINHOLE), np.linspace(50, 400, 200)
    for xy in (np.c_[along, along / 2], np.full((200, 2), 100)):
        homography, pose = build_estimator(PipelineConfig())(
            Matches.from_points(view, view, xy, 1.1 * xy + 9)
        )
        assert not homography
        assert not pose


@pytest.mark.parametrize("seed", range(6))
def test_homography_agrees_with_ground_truth(seed):
    translation, plane = np.random.default_rng(seed).normal(0, 0.4, 3), np.array([0.03, -0.05, 0.2])
    ground_truth = K @ (ROTATION + np.outer(translation, plane)) @ np.linalg.inv(K)
    matches = simulate_matches(
        make_pose(ROTATION, translation), seed, plane=plane, outlier_fraction=0.13 * seed
    )
    homography = build_ransac_homography(PipelineConfig())(matches)
    assert compute_corner_error_px(homography.b_from_a, ground_truth, SIZE) < 0.25
    expected_inliers = (
        np.hypot(*(apply_homography(ground_truth, matches.xy_a) - matches.xy_b).T) < 3
    )
    assert np.mean(homography.inliers == expected_inliers) > 0.995
    assert homography.confidence == homography.inliers.mean()


@pytest.mark.parametrize(
    "model_type, model",
    [
        (residuals.HOMOGRAPHY, ROTATION + 0.01),
        (residuals.ROTATION, ROTATION),
        (residuals.POSE, make_pose(ROTATION, [0.6, 0, -0.8])),
    ],
)
def test_jacobians_match_finite_differences(model_type, model):
    matches = simulate_matches(make_pose(ROTATION, [0.3, 0, -0.4]), count=20, outlier_fraction=0)
    points = np.hstack([PINHOLE.undistort(matches.xy_a), PINHOLE.undistort(matches.xy_b)])

    def linearise_at(current_model):
        rows = np.zeros((2, 9, residuals.BLOCK_SIZE))
        residuals.linearise_block(
            model_type, points.T.copy(), 0, current_model, 500.0, rows.ravel()
        )
        return rows[:, : residuals.PARAMETER_COUNTS[model_type] + 1]

    rows = linearise_at(model)
    assert rows[0, -1, :20].all()
    for i, step in enumerate(1e-7 * np.eye(rows.shape[1] - 1)):
        change = linearise_at(residuals.apply_step(model_type, model, step))[:, -1] - rows[:, -1]
        np.testing.assert_allclose(rows[:, i], change / 1e-7, atol=0.02, rtol=1e-3)
