"""Odometry accuracy against rendered and recorded ground truth."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from numba.core.registry import CPUDispatcher
from odometry_runs import CAMERA, evaluate_run, use_small_camera

import corr_ros
from corr_ros.benchmarks.inertial_run import compute_pose_nees
from corr_ros.benchmarks.odometry_run import CHI_SQUARE_95, reverse_frames, run_odometry
from corr_ros.frontend import corners, depth_search, patch_tracking, ray_correction
from corr_ros.geometry.camera import Camera
from corr_ros.geometry.poses import convert_vector_to_rotation, make_pose
from corr_ros.io.config import InputConfig
from corr_ros.io.ground_truth.trajectory import GroundTruthOptions, load_ground_truth
from corr_ros.io.sources import open_source
from corr_ros.odometry import bundle_adjustment, landmark_scores, pose_fit, surface_slopes
from corr_ros.odometry.checks import fixed_pattern
from corr_ros.simulation.calibration_errors import add_calibration_errors
from corr_ros.simulation.render import create_pinhole_camera
from corr_ros.simulation.rigs import (
    create_gallery_sequence,
    create_handheld_sequence,
    create_street_sequence,
)


@pytest.fixture(scope="module")
def gallery_results():
    return {
        s: evaluate_run(use_small_camera(create_gallery_sequence(40, s, seed=3)))
        for s in ("mono", "stereo", "rgbd")
    }


@pytest.mark.parametrize("sensor", ["mono", "stereo", "rgbd"])
def test_gallery_sequence_has_millimetre_accuracy(gallery_results, sensor):
    result = gallery_results[sensor]
    assert result.score.metrics["tracked"] == 1
    assert result.score.metrics["ate_m"] < 0.004
    assert result.score.metrics["rotation_deg"] < 0.2
    assert {step.sensor for step in result.steps} == {sensor}
    assert {pose.is_metric for pose in result.poses} == {sensor != "mono"}


def test_increments_lie_inside_their_region(gallery_results):
    squared_distances = np.concatenate(
        [result.compute_step_deviations() for result in gallery_results.values()]
    )
    assert np.mean(squared_distances < CHI_SQUARE_95) > 0.85


def test_increment_and_pose_covariances_are_consistent_with_calibration_errors():
    squared_distances, pose_nees = [], []
    for seed, sensor in enumerate(("stereo", "rgbd") * 3):
        sequence = use_small_camera(create_gallery_sequence(16, sensor, seed))
        result = evaluate_run(sequence, add_calibration_errors(sequence, seed))
        squared_distances.extend(result.compute_window_deviations(10))
        pose_nees.extend(compute_pose_nees(result))
    assert np.mean(np.array(squared_distances) < CHI_SQUARE_95) > 0.8
    assert 2 < np.median(squared_distances) < 8  # 5.3 for exact covariances
    assert np.mean(pose_nees, axis=0) == pytest.approx([3, 3], abs=2)


def test_pose_covariance_grows_with_distance(gallery_results):
    position_variances = [
        np.trace(pose.covariance[:3, :3]) for pose in gallery_results["stereo"].poses
    ]
    assert position_variances[-1] > 3 * position_variances[2] > 0


def test_landmarks_and_matches_lie_on_the_scene(gallery_results):
    run, result = (
        use_small_camera(create_gallery_sequence(40, "rgbd", seed=3)),
        gallery_results["stereo"],
    )
    pose = result.poses[-1]
    points = (pose.landmarks - pose.world_from_camera[:3, 3]) @ pose.world_from_camera[:3, :3]
    column, row = np.round(CAMERA.distort(points[:, :2] / points[:, 2:])).astype(int).T
    assert (
        np.median(np.abs(run.render_clean_frame(39).depth_m[row, column] / points[:, 2] - 1)) < 0.01
    )
    assert min(len(step.matches) for step in result.steps[1:]) > 200


def test_replay_is_bit_identical(gallery_results):
    repeated_result = evaluate_run(use_small_camera(create_gallery_sequence(15, "mono", seed=3)))
    for first, second in zip(gallery_results["mono"].poses, repeated_result.poses, strict=False):
        assert np.array_equal(first.world_from_camera, second.world_from_camera)


def test_monocular_scale_is_stable_along_street():
    run = replace(create_street_sequence(45), camera=create_pinhole_camera((600, 200), 80))
    poses = evaluate_run(run).poses
    steps = [np.linalg.norm(pose.increment.previous_from_camera[:3, 3]) for pose in poses[3:]]
    assert np.mean(steps[-5:]) == pytest.approx(np.mean(steps[:5]), rel=0.02)


@pytest.mark.parametrize(
    "camera",
    [
        Camera(CAMERA.k, np.array([-0.28, 0.07, 2e-4, 0, 0]), size=CAMERA.size),
        Camera(
            create_pinhole_camera((400, 300), 85).k,
            np.array([0.01, 0, 0, 0]),
            "equidistant",
            CAMERA.size,
        ),
    ],
)
def test_unrectified_stereo_pair_is_tracked(camera):
    right_from_left = make_pose(
        convert_vector_to_rotation([0.02, -0.04, 0.03]), [-0.12, 0.01, 0.005]
    )
    metrics = evaluate_run(
        use_small_camera(
            create_gallery_sequence(15, "stereo"), camera=camera, right_from_left=right_from_left
        )
    ).score.metrics
    assert metrics["tracked"] == 1
    assert metrics["ate_m"] < 0.004


def test_fast_outdoor_rgbd_sequence_preserves_scale():
    """Only the road is in range, and the first step is longer than any prior."""
    metrics = evaluate_run(create_street_sequence(8, "rgbd", seed=7)).score.metrics
    assert metrics["tracked"] == 1
    assert metrics["ate_m"] < 0.01


def test_downscaled_image_reports_matches_in_original_pixels():
    run = use_small_camera(
        create_gallery_sequence(8, "rgbd"), camera=create_pinhole_camera((800, 600))
    )
    result = evaluate_run(run, settings={"odometry.max_side_px": 400})
    assert result.score.metrics["ate_m"] < 0.003
    assert result.steps[-1].matches.xy_b[:, 0].max() > 750


def test_self_calibration_estimates_rolling_shutter():
    run = use_small_camera(create_handheld_sequence(40, "rgbd"))
    frames = list(run)
    calibrated_error, uncalibrated_error = (
        evaluate_run(run, frames, {"odometry.self_calibrate": is_enabled}).score.metrics["ate_m"]
        for is_enabled in (True, False)
    )
    assert calibrated_error < 0.004
    assert calibrated_error < uncalibrated_error / 4


def test_self_calibration_compensates_intrinsic_errors():
    perturbed_camera = Camera(
        CAMERA.k * [[1.005, 1, 1], [1, 1.005, 1], [1, 1, 1]], np.array([6e-3, 0, 0, 0])
    )
    run = use_small_camera(create_gallery_sequence(50, "rgbd"), calibration=perturbed_camera)
    frames = list(run)
    calibrated_error, uncalibrated_error = (
        evaluate_run(run, frames, {"odometry.self_calibrate": is_enabled}).score.metrics[
            "rotation_deg"
        ]
        for is_enabled in (True, False)
    )
    assert calibrated_error < uncalibrated_error / 2


def test_small_map_reuses_keyframe_slots():
    run = use_small_camera(create_gallery_sequence(40, "rgbd"))
    metrics = evaluate_run(
        run, settings={"odometry.keyframes": 4, "odometry.window": 8}
    ).score.metrics
    assert metrics["tracked"] == 1
    assert metrics["ate_m"] < 0.006


def test_no_kernel_has_two_signatures(gallery_results):
    """A second signature would be compiled during a run, because `warm_up` does not cover it."""
    corr_ros.Odometry().warm_up()
    kernels = (
        *(
            bundle_adjustment._minimise_cost,
            ray_correction.correct_rays,
            ray_correction.correct_inverse_depths,
            surface_slopes.fit_surface_slopes,
        ),
        *(
            depth_search.search_depths,
            depth_search.sample_depth_image,
            pose_fit.select_best_hypothesis,
        ),
        *(
            patch_tracking.select_landmarks,
            corners.find_occupied_cells,
            landmark_scores.compute_fit_weights,
            landmark_scores.score_track,
            patch_tracking.track_landmarks,
            fixed_pattern._compute_block_moments,
        ),
    )
    for kernel in kernels:
        assert isinstance(kernel, CPUDispatcher)
        assert len(kernel.signatures) == 1, kernel


@pytest.mark.parametrize(
    ("name", "ate_m", "rotation_deg"),
    [
        ("kitti_06_stereo", 0.038, 0.8),
        ("kitti_00_mono", 0.3, 1.5),
        ("euroc_mh01_stereo", 0.013, 0.25),
        ("euroc_v101_still", 0.001, 0.12),
        ("tum_fr1_rpy_rgbd", 0.025, 2.5),
        ("hololens_rgbd", 0.06, 1.5),
    ],
)
def test_recorded_sequences(data, name, ate_m, rotation_deg):
    source = open_source(data / "sequences" / name, sensor="auto")
    ground_truth = load_ground_truth(source, InputConfig(), GroundTruthOptions()).trajectory
    metrics = run_odometry(source, ground_truth).score.metrics
    assert metrics["tracked"] == 1
    assert metrics["ate_m"] < ate_m
    assert metrics["rotation_deg"] < rotation_deg


def test_recorded_increments_lie_in_their_confidence_region(data):
    source = open_source(data / "sequences" / "tum_fr1_rpy_rgbd", sensor="auto")
    frames, ground_truth = (
        list(source),
        load_ground_truth(source, InputConfig(), GroundTruthOptions()).trajectory,
    )
    forward, backward = (
        run_odometry(sequence, ground_truth) for sequence in (frames, reverse_frames(frames))
    )
    assert np.mean(forward.compute_reversal_deviations(backward) < CHI_SQUARE_95) >= 0.9
    errors, covariances = forward.compute_window_errors(15)
    squared_distances = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(covariances), errors)
    assert np.mean(squared_distances < CHI_SQUARE_95) >= 0.8


def test_recorded_flight_over_a_floor_does_not_diverge(data):
    source = open_source(data / "sequences" / "ardrone_down")
    ground_truth = load_ground_truth(source, InputConfig(), GroundTruthOptions()).trajectory
    metrics = run_odometry(islice(source, 150), ground_truth).score.metrics
    assert metrics["tracked"] > 0.95
    assert metrics["ate_m"] < 0.03
    assert metrics["rotation_deg"] < 3


def test_increments_cover_calibration_errors_that_leave_no_residual():
    sequence = create_street_sequence(11, "stereo", seed=202)
    result = evaluate_run(sequence, add_calibration_errors(sequence, 2022))
    assert result.compute_window_deviations(10).max() < CHI_SQUARE_95
