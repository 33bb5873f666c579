"""Inputs that allow a second, wrong solution: planes, tiles, and invalid right views."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from odometry_runs import CAMERA, evaluate_run, use_small_camera

from corr_ros.core.types import Matches, View
from corr_ros.estimation.pose import PoseEstimator
from corr_ros.geometry.poses import (
    compute_rotation_angle_rad,
    convert_vector_to_rotation,
    make_pose,
)
from corr_ros.odometry.planes import PlaneNormalEstimator, PlaneSolution, fit_plane
from corr_ros.simulation import patterns
from corr_ros.simulation.calibration_errors import add_calibration_errors
from corr_ros.simulation.render import compute_look_at_pose, create_pinhole_camera
from corr_ros.simulation.rigs import (
    SimulatedSequence,
    create_handheld_sequence,
    create_street_sequence,
)
from corr_ros.simulation.sequences import build_plane_scene

HEIGHT_M, TILE_SIZE_PX = 1.5, 48
METRES_PER_PX = HEIGHT_M / CAMERA.focal_px


def get_failure_reasons(result):
    return [step.pose.reason for step in result.steps if not step.pose]


@pytest.mark.parametrize("seed", range(8))
def test_plane_normal_estimator_never_selects_the_false_solution(seed):
    rng, view = np.random.default_rng(seed), View(CAMERA.size, camera=CAMERA)
    normal = convert_vector_to_rotation(rng.normal(0, 0.3, 3))[:, 2]
    velocity, acceleration, rate = rng.normal(0, [[0.015], [0.001], [0.005]], (3, 3))
    xy_a = rng.uniform(0, CAMERA.size, (150, 2))
    rays = np.column_stack([CAMERA.undistort(xy_a), np.ones(len(xy_a))])
    estimator, solution = PlaneNormalEstimator(), None
    for index in range(1, 20):
        rotation = convert_vector_to_rotation(rate * index)
        points = (
            rays / (rays @ normal)[:, None] @ rotation.T + (velocity + acceleration * index) * index
        )
        xy_b = CAMERA.distort(points[:, :2] / points[:, 2:]) + rng.normal(0, 0.3, xy_a.shape)
        fit = fit_plane(Matches.from_points(view, view, xy_a, xy_b))
        if solution := estimator.estimate_pose(view, fit, np.zeros(3)):
            break
    assert solution.normal @ normal > np.cos(np.radians(25))
    assert compute_rotation_angle_rad(solution.b_from_a[:3, :3].T @ rotation) < np.radians(1)


def test_covariance_covers_a_first_translation_that_the_shutter_distorts():
    """A fast rotation under a rolling shutter turns this run's first translation by 90 degrees."""
    sequence = use_small_camera(create_handheld_sequence(13, "mono", 406))
    result = evaluate_run(sequence, add_calibration_errors(sequence, 406))
    first_from_world = np.linalg.inv(sequence.get_world_from_camera(0))
    translated = [
        (index, step.pose)
        for index, step in enumerate(result.steps)
        if step.pose and step.pose.world_from_camera[:3, 3].any() and not step.pose.resets
    ]
    assert len(translated) > 3
    for index, pose in translated:
        position, expected = (
            pose.world_from_camera[:3, 3],
            first_from_world @ sequence.get_world_from_camera(index),
        )
        error = position - expected[:3, 3] * np.linalg.norm(position) / np.linalg.norm(
            expected[:3, 3]
        )
        assert error @ np.linalg.solve(pose.covariance[:3, :3], error) < 12


def test_map_whose_translation_contradicts_the_matches_is_abandoned(monkeypatch):
    def reverse_translation(self, matches, prior):
        pose = estimate_pose(self, matches, prior)
        is_from_tracks = pose and (matches.scores == 1).all()
        return replace(pose, b_from_a=pose.b_from_a * [1, 1, 1, -1]) if is_from_tracks else pose

    estimate_pose = PoseEstimator.__call__
    monkeypatch.setattr(PoseEstimator, "__call__", reverse_translation)
    result = evaluate_run(use_small_camera(create_street_sequence(5, "mono")))
    assert "contradicts the epipolar geometry" in get_failure_reasons(result)[0]


def test_map_on_false_plane_solution_is_abandoned(monkeypatch):
    def select_false_solution(_self, _keyframe, fit, _rate_rad_s):
        monkeypatch.undo()
        _, rotations, translations, normals = cv2.decomposeHomographyMat(fit.b_from_a, np.eye(3))
        index = np.argsort(np.reshape(normals, (-1, 3))[:, 2])[2]
        return PlaneSolution(
            make_pose(rotations[index], translations[index]), normals[index].ravel(), 0.7
        )

    def get_pose(time_s):
        camera_position = np.array(
            [0.4 * np.sin(time_s), 0.4 * (1 - np.cos(time_s)), 1.5 + 0.4 * time_s]
        )
        return compute_look_at_pose(camera_position, camera_position - [0, 0, 1])

    monkeypatch.setattr(PlaneNormalEstimator, "estimate_pose", select_false_solution)
    result = evaluate_run(SimulatedSequence(build_plane_scene(), get_pose, 25, camera=CAMERA))
    assert any("diverged" in reason for reason in get_failure_reasons(result))


def track_tiled_floor(variation_std, offsets_px):
    """Return the run of an RGB-D camera above tiles that differ by `variation_std` grey levels."""
    rng = np.random.default_rng(0)
    tile = cv2.resize(patterns.generate_mosaic(rng)[:96, :96], (TILE_SIZE_PX,) * 2)
    texture = np.tile(tile, (16, 16)).astype(np.float32)
    variation = cv2.GaussianBlur(rng.standard_normal(texture.shape), (0, 0), 2)
    texture += variation_std * variation / variation.std()
    scene = build_plane_scene(texture.clip(0, 255).astype(np.uint8), len(texture) * METRES_PER_PX)

    def get_pose(time_s):
        x = offsets_px[round(10 * time_s)] * METRES_PER_PX
        return compute_look_at_pose([x, 0, HEIGHT_M], [x, 0, 0])

    return evaluate_run(SimulatedSequence(scene, get_pose, len(offsets_px), "rgbd", camera=CAMERA))


@pytest.mark.parametrize(
    ("variation_std", "offsets_px"), [(6, [0, 3, 6, 9, 53, 56]), (0, [0, 3, 6, 9, 12, 15])]
)
def test_tile_period_is_resolved_correctly(variation_std, offsets_px):
    poses = track_tiled_floor(variation_std, offsets_px).poses
    estimates_px = [pose.world_from_camera[0, 3] / METRES_PER_PX for pose in poses]
    assert estimates_px == pytest.approx(offsets_px, abs=0.5)


def test_sudden_step_over_identical_tiles_fails():
    result = track_tiled_floor(0, [0, 3, 6, 9, 53, 56])
    assert "repeated texture" in result.steps[4].pose.reason
    assert result.steps[5].pose.resets == 1


@pytest.fixture(scope="module")
def street_sequence():
    run = use_small_camera(
        create_street_sequence(9, "stereo"), camera=create_pinhole_camera((600, 200), 80)
    )
    return run, list(run)


def replace_images(frame, left, right):
    return replace(frame, image=left, right=replace(frame.right, image=right))


@pytest.mark.parametrize(
    ("select_images", "expected_reason"),
    [
        (lambda frame, _: (frame.image, frame.image), "no disparity"),
        (lambda frame, _: (frame.right.image, frame.image), "exchange the two image topics"),
        (lambda frame, later: (frame.image, later.right.image), "synchronised"),
    ],
    ids=["duplicated", "swapped", "one frame ahead"],
)
def test_invalid_right_view_yields_no_pose(street_sequence, select_images, expected_reason):
    run, frames = street_sequence
    invalid = [replace_images(frames[i], *select_images(*frames[i : i + 2])) for i in range(4)]
    reasons = get_failure_reasons(evaluate_run(run, invalid))
    assert [expected_reason in reason for reason in reasons] == 4 * [True]


def test_right_view_that_becomes_invalid_preserves_scale(street_sequence):
    run, frames = street_sequence
    frozen = [replace_images(frame, frame.image, frame.image) for frame in frames[2:]]
    result = evaluate_run(run, frames[:2] + frozen)
    assert result.score.metrics["ate_m"] < 0.02
    assert "right image" in result.steps[-1].pose.reason
