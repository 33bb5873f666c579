"""SLAM with an IMU, and with a rolling shutter."""

from dataclasses import replace

import cv2
import numpy as np

from corr_ros import PipelineConfig, Slam
from corr_ros.benchmarks.odometry_run import get_ground_truth
from corr_ros.core.config import update_config
from corr_ros.geometry.mounting import compute_twist
from corr_ros.io.trajectory_scale import TrajectoryAccumulator
from corr_ros.metrics.trajectory_score import score_trajectory
from corr_ros.simulation.imu import SimulatedImu
from corr_ros.simulation.render import create_pinhole_camera
from corr_ros.simulation.rigs import create_handheld_sequence

CAMERA = create_pinhole_camera((320, 240))
CONFIG = update_config(PipelineConfig(), {"odometry.landmarks": 300})


def add_shutter_translation(sequence, index):
    """Return frame `index`, warped by the translation that the renderer's shutter omits."""
    frame, (width, height), k = sequence[index], CAMERA.size, CAMERA.k
    times_s = index / sequence.rate_hz + np.array([-0.5, 0.5]) * sequence.readout_s
    shift = compute_twist(np.linalg.solve(*map(sequence.pose_function, times_s)))[:3]
    v, u = np.indices((height, width))
    x, y, z = np.moveaxis(np.dstack([u, v, np.ones_like(u)]), 2, 0) + np.multiply.outer(
        k @ shift, (v / height - 0.5) / frame.depth_m
    )
    xy = np.dstack([x / z, y / z]).astype(np.float32)
    image = cv2.remap(frame.image, xy, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    depth_m = cv2.remap(frame.depth_m, xy, None, cv2.INTER_NEAREST) / z.astype(np.float32)
    return replace(frame, image=image, depth_m=depth_m)


def test_translation_during_the_readout_is_corrected():
    sequence = replace(create_handheld_sequence(30, "rgbd", seed=1), camera=CAMERA, readout_s=0.06)
    slam, ground_truth = Slam(CONFIG), get_ground_truth(sequence)
    poses = [slam.step(add_shutter_translation(sequence, i)).pose for i in range(len(sequence))]
    odometry_ate_m, slam_ate_m = (
        score_trajectory(trajectory, ground_truth, ground_truth.stamps_ns).metrics["ate_m"]
        for trajectory in (TrajectoryAccumulator(poses).to_trajectory(), slam.compute_trajectory())
    )
    assert slam_ate_m < 0.85 * odometry_ate_m


def test_monocular_map_with_an_imu_is_metric_and_connected_across_a_handover():
    """From frame 32 on the images are inverted, so only the IMU relates the two segments."""
    sequence = create_handheld_sequence(70, "mono", seed=2)
    sequence = replace(sequence, camera=CAMERA, readout_s=0.0, imu=SimulatedImu())
    slam = Slam(CONFIG)
    for index, frame in enumerate(sequence):
        slam.step(frame if index < 32 else replace(frame, image=255 - frame.image))
    trajectory, nodes = slam.compute_trajectory(), slam.backend.map.graph.nodes
    true_poses = get_ground_truth(sequence).world_from_camera
    errors = trajectory.world_from_camera - np.linalg.solve(true_poses[0], true_poses)
    assert trajectory.is_metric and np.linalg.norm(errors[10:, :3, 3], axis=1).max() < 0.04
    assert len(set(nodes["component_id"])) == 1 and nodes["gravity_direction"][-1].any()
    assert slam.map_from_camera is not None
