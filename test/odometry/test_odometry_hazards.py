"""Scenes and inputs that violate the assumptions of visual odometry."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from odometry_runs import CAMERA, evaluate_run, use_small_camera

from corr_ros import Failure, Odometry
from corr_ros.benchmarks.odometry_run import blank_frames
from corr_ros.errors import InputError
from corr_ros.geometry.poses import convert_vector_to_rotation, make_pose
from corr_ros.simulation.render import compute_look_at_pose, create_pinhole_camera
from corr_ros.simulation.rigs import (
    SimulatedSequence,
    create_crossing_sequence,
    create_gallery_sequence,
)
from corr_ros.simulation.sequences import build_gallery_scene, build_plane_scene

INITIAL_POSE = compute_look_at_pose([0.3, -2.8, 1.5], [0, 0, 1.2])


def get_failure_reasons(result):
    return [step.pose.reason for step in result.steps if isinstance(step.pose, Failure)]


@pytest.fixture(scope="module")
def gallery_sequence():
    run = use_small_camera(create_gallery_sequence(36, "rgbd", seed=2))
    return run, list(run)


@pytest.mark.parametrize("sensor", ["mono", "stereo", "rgbd"])
def test_stationary_camera_adds_no_keyframes(sensor):
    run = SimulatedSequence(
        build_gallery_scene(),
        lambda _: INITIAL_POSE,
        60,
        sensor,
        camera=CAMERA,
        intensity_noise_std=4.0,
    )
    view = run.render_clean_frame(0)
    result = evaluate_run(run, (run.add_sensor_noise(view, i) for i in range(len(run))))
    assert [pose.is_keyframe for pose in result.poses] == [True] + 59 * [False]
    assert result.max_displacement < 0.002


def test_pure_rotation_is_reported_and_its_translation_flagged():
    def get_pose(time_s):
        return INITIAL_POSE @ make_pose(
            convert_vector_to_rotation([0.2 * np.sin(2 * time_s), 0.5 * time_s, 0.1 * time_s])
        )

    result = evaluate_run(SimulatedSequence(build_gallery_scene(), get_pose, 30, camera=CAMERA))
    assert len(result.poses) == 30
    assert all("cannot observe its translation" in pose.warning for pose in result.poses)
    assert result.max_displacement < 1e-6
    assert result.score.metrics["rotation_deg"] < 0.05


def test_planar_initialisation_waits_for_third_view():
    def get_pose(time_s):
        return compute_look_at_pose([0, -2 + 0.5 * time_s, 1.2], [0, -1 + 0.5 * time_s, 0])

    result = evaluate_run(SimulatedSequence(build_plane_scene(), get_pose, 25, camera=CAMERA))
    assert all("plane" in reason for reason in get_failure_reasons(result))
    assert len(result.poses) >= 18
    assert result.score.metrics["rotation_deg"] < 0.1
    assert result.score.metrics["ate_m"] < 0.002


@pytest.mark.parametrize(("sensor", "speed"), [("stereo", 0.0), ("rgbd", 0.0), ("stereo", 0.3)])
def test_moving_objects_do_not_bias_pose(sensor, speed):
    result = evaluate_run(use_small_camera(create_crossing_sequence(55, sensor, speed_m_s=speed)))
    assert len(result.poses) == 55
    assert result.score.errors_m.max() < 0.01


@pytest.mark.parametrize(
    ("mode", "body_row_count", "ignored_fraction", "ate_m"),
    [("rgbd", 100, 0, 0.01), ("mono", 75, 0, 0.04), ("rgbd", 180, 0.62, 0.01)],
)
def test_robot_body_in_view_does_not_bias_pose(
    gallery_sequence, mode, body_row_count, ignored_fraction, ate_m
):
    run = replace(
        gallery_sequence[0],
        pose_function=lambda time_s: gallery_sequence[0].pose_function(
            0.12 * max(time_s - 0.7, 0) ** 2
        ),
    )
    body = gallery_sequence[1][0].image[60 : 60 + body_row_count]

    def overlay_body(frame):
        depth_m = np.vstack([frame.depth_m[: -len(body)], np.full(body.shape, 0.5, np.float32)])
        return replace(frame, image=np.vstack([frame.image[: -len(body)], body]), depth_m=depth_m)

    settings = {"odometry.mode": mode, "odometry.ignore_bottom": ignored_fraction}
    metrics = evaluate_run(run, map(overlay_body, run), settings).score.metrics
    assert metrics["tracked"] > 0.9
    assert metrics["ate_m"] < ate_m


def add_projector_dots(frames, scene_gain, dot_gain):
    dot_mask = np.random.default_rng(0).random(frames[0].image.shape) < 0.01
    dots = dot_gain * cv2.GaussianBlur(dot_mask.astype(np.float32), (0, 0), 1.1)
    images = (np.clip(scene_gain * frame.image + dots, 0, 255).astype("u1") for frame in frames)
    return [replace(frame, image=image) for frame, image in zip(frames, images, strict=True)]


def test_dominant_projector_dots_cause_tracking_failure(gallery_sequence):
    run, frames = gallery_sequence[0], add_projector_dots(gallery_sequence[1][:20], 0.4, 1200)
    failure_reasons = get_failure_reasons(evaluate_run(run, frames))
    assert len(failure_reasons) == 19  # every frame but the origin
    assert all("pattern moves with the camera" in reason for reason in failure_reasons)
    assert not get_failure_reasons(
        evaluate_run(run, [replace(frames[0], view=frame.view) for frame in frames])
    )


def test_projector_dots_on_an_established_map_cause_only_warning(gallery_sequence):
    run, frames = gallery_sequence
    result = evaluate_run(
        run, add_projector_dots(frames[:3], 0.55, 0) + add_projector_dots(frames[3:16], 0.55, 900)
    )
    assert result.score.metrics["ate_m"] < 0.01
    assert "pattern moves with the camera" in result.poses[-1].warning


def test_projector_dots_never_freeze_the_pose(gallery_sequence):
    """Half of the inliers are dots at this contrast. The camera moves by 12 cm per frame."""
    frames = add_projector_dots(gallery_sequence[1][:8], 0.6, 900)
    increments = [pose.increment for pose in evaluate_run(gallery_sequence[0], frames).poses]
    steps_m = [np.linalg.norm(step.previous_from_camera[:3, 3]) for step in increments if step]
    assert steps_m == pytest.approx([0.12] * len(steps_m), abs=0.02)
    assert steps_m


@pytest.mark.parametrize("mode", ["rgbd", "mono"])
def test_tracking_recovers_after_blank_frames(gallery_sequence, mode):
    run, frames = gallery_sequence
    result = evaluate_run(run, blank_frames(frames), {"odometry.mode": mode})
    assert [("blank" in reason) for reason in get_failure_reasons(result)] == 5 * [True]
    assert result.resets == 0
    assert result.score.metrics["ate_m"] < 0.004


@pytest.mark.parametrize("pruner", ["gms", "lmcnet"])
def test_feature_matching_recovers_from_unpredicted_jump(gallery_sequence, pruner):
    run, frames = gallery_sequence
    later_frames = [replace(frames[i + 8], view=frames[i].view) for i in range(8, 16)]
    later_frames = [
        replace(f, image=f.image[::-1, ::-1].copy()) for f in later_frames
    ]  # upside down
    later_frames = [replace(f, depth_m=f.depth_m[::-1, ::-1].copy()) for f in later_frames]
    poses = evaluate_run(run, frames[:8] + later_frames, {"pruner.method": pruner}).poses
    assert len(poses) == 16
    assert poses[8].is_recovered
    expected_pose = (
        np.linalg.inv(run.get_world_from_camera(0)) @ run.get_world_from_camera(23) * [-1, -1, 1, 1]
    )
    assert np.abs(poses[-1].world_from_camera - expected_pose).max() < 0.01


def test_scene_change_restarts_from_last_pose(gallery_sequence):
    run, frames = gallery_sequence
    other = use_small_camera(create_gallery_sequence(120, "rgbd", seed=9))
    other_scene_frames = [replace(other[80 + i], view=frames[i].view) for i in range(10, 30)]
    result = evaluate_run(run, frames[:10] + other_scene_frames)
    before, after = result.poses[9:11]
    assert len(get_failure_reasons(result)) >= 10
    assert (before.resets, after.resets, after.increment) == (0, 1, None)
    assert np.allclose(before.world_from_camera, after.world_from_camera)
    assert np.trace(after.covariance) > 100 * np.trace(before.covariance)


@pytest.mark.parametrize("mode", ["rgbd", "mono"])
def test_noise_images_yield_no_pose(gallery_sequence, mode):
    run, frames = gallery_sequence
    rng = np.random.default_rng(0)
    noise = [replace(f, image=rng.integers(256, size=f.image.shape, dtype="u1")) for f in frames]
    result = evaluate_run(run, frames[:5] + noise[5:20], {"odometry.mode": mode})
    assert len(result.poses) == 5


def test_resolution_change_keeps_pose_continuous(gallery_sequence):
    run, frames = gallery_sequence
    low_resolution_run = replace(run, camera=create_pinhole_camera((320, 240)))
    result = evaluate_run(run, frames[:6] + [low_resolution_run[i] for i in range(6, 12)])
    assert (len(result.poses), result.resets) == (12, 1)
    assert np.allclose(result.poses[5].world_from_camera, result.poses[6].world_from_camera)


def test_failure_reason_names_missing_input(gallery_sequence):
    run, frames = gallery_sequence
    first_frame = frames[0]
    uncalibrated = replace(first_frame, view=replace(first_frame.view, camera=None))
    assert "calibration" in Odometry().step(uncalibrated).pose.reason
    assert (
        "depth in range"
        in Odometry().step(replace(first_frame, depth_m=0 * first_frame.depth_m)).pose.reason
    )
    assert (
        "right image"
        in get_failure_reasons(evaluate_run(run, [first_frame], {"odometry.mode": "stereo"}))[0]
    )


def test_depth_image_with_invalid_dtype_or_shape_raises(gallery_sequence):
    first_frame = gallery_sequence[1][0]
    with pytest.raises(InputError, match="uint16; expected floating-point metres"):
        Odometry().step(
            replace(first_frame, depth_m=(1000 * first_frame.depth_m).astype(np.uint16))
        )
    with pytest.raises(InputError, match="has shape"):
        Odometry().step(replace(first_frame, depth_m=first_frame.depth_m[:100]))


def test_repeated_stamps_are_dropped_and_reset_returns_to_the_origin(gallery_sequence):
    odometry, frames = Odometry(), gallery_sequence[1]
    assert all(odometry.step(frame).pose for frame in frames[:3])
    assert odometry.step(frames[2]) is None
    odometry.reset()
    assert np.array_equal(odometry.step(frames[3]).pose.world_from_camera, np.eye(4))
